//! `LISTEN` on a connection of its own, which is restored after any failure.
//!
//! `subscription` owns the connection and the channels, `event` the queue, and `driver` decides
//! which thread reads the socket.

mod driver;
mod event;
mod subscription;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError};

use driver::{FEATURE_NAME, ListenerDriver};
use event::EventQueue;
pub use event::{ListenerEvent, Notification};
use subscription::Subscription;

use super::Db;
use super::dedicated::MonitorThread;
use crate::context::{self, Cancel};
use crate::error::Result;

/// Receives notifications, from [`Db::listen`]. Dropping it closes its connection.
///
/// It reconnects after any failure. A notification is never lost without a
/// [`Reconnected`](ListenerEvent::Reconnected) or [`Overflowed`](ListenerEvent::Overflowed) event.
/// If several threads receive, each event goes to one of them.
///
/// ```
/// use millpond::ListenerEvent;
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let listener = db.listen(&["orders"])?;
/// db.execute("SELECT pg_notify($1, $2)", &[&"orders", &"42"])?;
///
/// let ListenerEvent::Notification(order) = listener.recv()? else { panic!("it was lost") };
/// assert_eq!((order.channel(), order.payload()), ("orders", "42"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Listener {
    thread: MonitorThread,
    driver: Arc<ListenerDriver>,
    receiver: Receiver<ListenerEvent>,
}

/// # Notifications
impl Db {
    /// Subscribes to `channels`, and returns once the server has acknowledged that.
    ///
    /// Names are quoted, so they are case-sensitive, as in `pg_notify`. Each must be 1 to 63 bytes
    /// long. The listener's connection counts towards max open. A timeout or deadline of this `Db`
    /// limits only this call, whereas its [`Cancel`] or [`close`](Db::close) ends the listener.
    #[track_caller]
    pub fn listen(&self, channels: &[&str]) -> Result<Listener> {
        let (location, stop_token) = (Location::caller(), Cancel::new());
        let mut db = self.with_cancel(&stop_token).with_cancel(self.pool.close_token());
        let context = db.build_context();
        let (queue, receiver) = EventQueue::new();
        let mut subscription = Subscription::new(channels, queue)?;
        db.acquire_dedicated(FEATURE_NAME, context.clone(), location)
            .and_then(|lease| subscription.connect(lease, &context))
            .map_err(|error| db.map_close_error(error))?;
        // A reconnect must be able to queue, even if this call could not.
        (db.context.deadline, db.wait_timeout) = (None, None);
        let driver = Arc::new(ListenerDriver::new(db, location, subscription)?);
        let background = Arc::clone(&driver);
        let thread = MonitorThread::spawn("millpond-listen", stop_token, move || background.run())?;
        Ok(Listener { thread, driver, receiver })
    }
}

impl Listener {
    /// Blocks until the next event.
    ///
    /// Fails with [`Cancelled`](crate::ErrorKind::Cancelled) or
    /// [`Closed`](crate::ErrorKind::Closed) once the listener has ended, even if events are queued.
    pub fn recv(&self) -> Result<ListenerEvent> {
        Ok(self.recv_until(None)?.expect("only a deadline ends the wait without an event"))
    }

    /// Like [`recv`](Listener::recv), but returns `None` after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<ListenerEvent>> {
        self.recv_until(context::after(timeout))
    }

    /// The bounded channel of events, for [`select!`](crossbeam_channel::select).
    ///
    /// It is disconnected when the listener ends; [`recv`](Listener::recv) then returns the reason.
    pub fn receiver(&self) -> &Receiver<ListenerEvent> {
        self.driver.switch_to_channel();
        &self.receiver
    }

    /// Adds `channel`, and waits for the server's acknowledgement under the timeout of the `Db`.
    ///
    /// During a reconnect it returns immediately, and the channel is subscribed before the
    /// `Reconnected` event.
    pub fn listen(&self, channel: &str) -> Result<()> {
        self.thread.check_process()?;
        self.driver.run_command(|subscription, context| subscription.add_channel(channel, context))
    }

    /// Removes `channel`. Notifications that were sent before may still be delivered.
    pub fn unlisten(&self, channel: &str) -> Result<()> {
        self.thread.check_process()?;
        self.driver.run_command(|subscription, context| {
            subscription.remove_channel(channel, context);
            Ok(())
        })
    }

    fn recv_until(&self, deadline: Option<Instant>) -> Result<Option<ListenerEvent>> {
        self.thread.check_process()?;
        let mut has_read = false;
        loop {
            self.driver.check_context()?;
            match self.receiver.try_recv() {
                Ok(event) => return Ok(Some(event)),
                Err(TryRecvError::Disconnected) => return Err(self.driver.build_exit_error()),
                Err(TryRecvError::Empty) if has_read && context::has_passed(deadline) => {
                    return Ok(None);
                }
                Err(TryRecvError::Empty) => {}
            }
            let Some(_reader_lock) = self.driver.lock_reader() else { break };
            // The previous reader may have queued events since the check above.
            if self.receiver.is_empty() {
                self.driver.read_input(deadline);
                has_read = true;
            }
        }
        let result = match deadline {
            Some(deadline) => self.receiver.recv_deadline(deadline),
            None => self.receiver.recv().map_err(RecvTimeoutError::from),
        };
        match result {
            Err(RecvTimeoutError::Disconnected) => Err(self.driver.build_exit_error()),
            result => Ok(result.ok()),
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("queued", &self.receiver.len()).finish_non_exhaustive()
    }
}
