//! The timer thread, which runs the pool's maintenance.

use std::time::Duration;
use std::{io, thread};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use parking_lot::Mutex;

/// A single thread, started lazily.
#[derive(Default)]
pub(super) struct Timer(Mutex<State>);

#[derive(Default)]
enum State {
    #[default]
    Unstarted,
    Running(Sender<()>),
    Stopped,
}

impl Timer {
    /// Calls `tick` on the timer thread now, and again after each delay that it returns. If the
    /// thread is already running, it keeps its original `tick`.
    pub(super) fn wake(
        &self,
        mut tick: impl FnMut() -> Duration + Send + 'static,
    ) -> io::Result<()> {
        let mut state = self.0.lock();
        match &*state {
            // A full channel means that a wakeup is already pending.
            State::Running(sender) => _ = sender.try_send(()),
            State::Stopped => {}
            State::Unstarted => {
                let (sender, receiver) = bounded(1);
                let run = move || {
                    while receiver.recv_timeout(tick()) != Err(RecvTimeoutError::Disconnected) {}
                };
                thread::Builder::new().name("millpond-timer".into()).spawn(run)?;
                *state = State::Running(sender);
            }
        }
        Ok(())
    }

    pub(super) fn stop(&self) {
        *self.0.lock() = State::Stopped;
    }
}
