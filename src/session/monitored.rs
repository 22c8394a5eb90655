//! Commands on a session that is held indefinitely, and so must itself detect a silent network.

use std::os::fd::OwnedFd;
use std::time::Duration;

use super::Session;
use crate::connection::Poller;
use crate::context::{self, CallContext};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::ConnectionState;

/// How long the server may send nothing while a command is in flight.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

impl Session {
    /// Processes available input without blocking. Returns whether more may be available.
    pub(crate) fn try_receive(&mut self) -> Result<bool> {
        self.connection().try_receive().map_err(|error| self.driver.attach_server_error(error))
    }

    /// Runs a script of the session's own, and returns the values of its rows as text. `socket` is
    /// a duplicate of the session's.
    ///
    /// The connection is closed after `RESPONSE_TIMEOUT` of silence, or `grace_period` after
    /// `context` ends. NotificationResponse messages that precede the response are passed to
    /// `on_notifications` after each read, so they do not accumulate.
    pub(crate) fn run_monitored(
        &mut self,
        sql: &str,
        (poller, socket): (&Poller, &OwnedFd),
        context: &CallContext,
        grace_period: Duration,
        mut on_notifications: impl FnMut(&[u8]),
    ) -> Result<Vec<String>> {
        context.check()?;
        let mut timeout_at = context::after(RESPONSE_TIMEOUT);
        self.connection().start_internal(timeout_at);
        self.drain_client()?;
        self.start_script(sql)?;
        self.send_batch()?;
        let mut grace_period_end = None;
        let error = context.with_waker(poller.signal(), || {
            loop {
                let has_input = self.try_receive().ok()?;
                if self.protocol().state() == ConnectionState::Ready {
                    return None;
                }
                on_notifications(&self.protocol().take_notifications());
                if let Some(reason) = context.cancel_reason() {
                    let end = grace_period_end.get_or_insert_with(|| context::after(grace_period));
                    if context::has_passed(*end) {
                        return Some(reason.error());
                    }
                }
                if has_input {
                    timeout_at = context::after(RESPONSE_TIMEOUT);
                } else if context::has_passed(timeout_at) {
                    let message = format!("the server sent no response for {RESPONSE_TIMEOUT:?}");
                    return Some(Error::new(ErrorKind::ConnectionLost, message));
                } else {
                    let deadline = grace_period_end.unwrap_or(context.deadline);
                    poller.wait_for_input(Some(socket), context::earliest(timeout_at, deadline));
                }
            }
        });
        if let Some(error) = &error {
            self.abort(error);
        }
        let mut values = Vec::new();
        self.read_text_values(&mut values).map(|()| values)
    }
}
