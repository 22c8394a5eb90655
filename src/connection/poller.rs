//! A wait for a socket that another thread can interrupt.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::context::{self, Signal};

/// POLLHUP and POLLERR need no flag. Only Linux also reports the peer's FIN.
#[cfg(target_os = "linux")]
const HANGUP_INTEREST: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const HANGUP_INTEREST: PollFlags = PollFlags::empty();

/// Blocks one thread in `poll(2)` on a socket and a [`Signal`]. A wait may end early.
pub(crate) struct Poller {
    signal: Signal,
    reader: UnixStream,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Poller> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Poller { signal: Signal::with_writer(writer), reader })
    }

    /// The signal that ends the current wait, or else the next one.
    pub(crate) fn signal(&self) -> &Signal {
        &self.signal
    }

    /// Blocks until `socket` has input, the signal is notified or `deadline` passes.
    pub(crate) fn wait_for_input(&self, socket: Option<&OwnedFd>, deadline: Option<Instant>) {
        self.wait(socket, PollFlags::IN, deadline);
    }

    /// Like `wait_for_input`, but ignores input. Returns whether the connection is closed.
    pub(crate) fn wait_for_hangup(&self, socket: &OwnedFd, deadline: Option<Instant>) -> bool {
        self.wait(Some(socket), HANGUP_INTEREST, deadline)
    }

    fn wait(
        &self,
        socket: Option<&OwnedFd>,
        interest: PollFlags,
        deadline: Option<Instant>,
    ) -> bool {
        let timeout =
            context::remaining(deadline).and_then(|timeout| Timespec::try_from(timeout).ok());
        let reader = self.reader.as_fd();
        let mut descriptors = [
            PollFd::from_borrowed_fd(reader, PollFlags::IN),
            PollFd::from_borrowed_fd(socket.map_or(reader, AsFd::as_fd), interest),
        ];
        // EINTR and ENOMEM only end the wait early.
        _ = poll(&mut descriptors[..1 + usize::from(socket.is_some())], timeout.as_ref());
        if !descriptors[0].revents().is_empty() {
            _ = (&self.reader).read(&mut [0; 256]);
        }
        !descriptors[1].revents().is_empty()
    }
}
