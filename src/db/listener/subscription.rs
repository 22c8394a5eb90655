//! A listener's channels, and the connection on which they are subscribed.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::event::{EventQueue, ListenerEvent};
use crate::connection::Poller;
use crate::context::CallContext;
use crate::db::dedicated::build_resource_error;
use crate::db::lease::Lease;
use crate::error::{Error, ErrorKind, Result};

/// How long the connection may be without input before it is pinged.
const PING_INTERVAL: Duration = Duration::from_secs(5);

/// The server truncates a longer identifier, so that it names another channel.
const MAX_CHANNEL_LENGTH: usize = 63;

pub(super) struct Subscription {
    channels: BTreeSet<String>,
    /// `None` from a failure until the background thread has reconnected.
    connection: Option<ListenerConnection>,
    queue: EventQueue,
    /// Waits for the responses to commands.
    poller: Poller,
    ping_at: Instant,
}

struct ListenerConnection {
    lease: Lease,
    /// A duplicate, on which threads wait without locking the subscription.
    socket: Arc<OwnedFd>,
}

impl Subscription {
    pub(super) fn new(channels: &[&str], queue: EventQueue) -> Result<Subscription> {
        channels.iter().try_for_each(|channel| validate_channel(channel))?;
        Ok(Subscription {
            channels: channels.iter().map(|&channel| channel.to_owned()).collect(),
            connection: None,
            queue,
            poller: Poller::new().map_err(build_resource_error)?,
            ping_at: Instant::now(),
        })
    }

    pub(super) fn socket(&self) -> Option<Arc<OwnedFd>> {
        self.connection.as_ref().map(|connection| Arc::clone(&connection.socket))
    }

    pub(super) fn ping_at(&self) -> Instant {
        self.ping_at
    }

    /// Subscribes to every channel on `lease`.
    pub(super) fn connect(&mut self, mut lease: Lease, context: &CallContext) -> Result<()> {
        let socket = lease.session().connection().duplicate_socket();
        let socket = Arc::new(socket.map_err(build_resource_error)?);
        self.connection = Some(ListenerConnection { lease, socket });
        self.subscribe(&self.channels.clone(), context).inspect_err(|_| self.disconnect())
    }

    pub(super) fn reconnect(&mut self, lease: Lease, context: &CallContext) -> Result<()> {
        self.connect(lease, context)?;
        self.queue.push_gap(ListenerEvent::Reconnected);
        Ok(())
    }

    /// Closes the connection. A reset for reuse would have to read every pending notification.
    fn disconnect(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.lease.discard();
        }
    }

    fn record_failure(&mut self, error: &Error) {
        if let Some(connection) = &mut self.connection
            && error.kind() != ErrorKind::Cancelled
        {
            let target = &connection.lease.session().shared.config;
            log::warn!("the listener's connection to {target} failed; reconnecting: {error}");
        }
        self.disconnect();
    }

    pub(super) fn add_channel(&mut self, channel: &str, context: &CallContext) -> Result<()> {
        validate_channel(channel)?;
        match self.subscribe(&BTreeSet::from([channel.to_owned()]), context) {
            Err(error) if error.kind() != ErrorKind::ConnectionLost => return Err(error),
            // The next connection subscribes before it reports `Reconnected`.
            _ => self.channels.insert(channel.to_owned()),
        };
        Ok(())
    }

    pub(super) fn remove_channel(&mut self, channel: &str, context: &CallContext) {
        if self.channels.remove(channel) {
            self.run_or_disconnect(&format!("UNLISTEN {}", escape_identifier(channel)), context);
        }
    }

    pub(super) fn ping_if_due(&mut self, context: &CallContext) {
        if Instant::now() >= self.ping_at {
            self.run_or_disconnect("", context);
        }
    }

    /// Reads once without blocking, and queues the notifications. Returns whether anything
    /// happened; if not, the next input will make the socket readable.
    pub(super) fn receive(&mut self) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        let session = connection.lease.session();
        let result = session.try_receive();
        let messages = session.connection().protocol_mut().take_notifications();
        self.queue.push_notifications(&messages);
        match result {
            Ok(false) => return !messages.is_empty(),
            Ok(true) => self.ping_at = Instant::now() + PING_INTERVAL,
            Err(error) => self.record_failure(&error),
        }
        true
    }

    fn subscribe(&mut self, channels: &BTreeSet<String>, context: &CallContext) -> Result<()> {
        // The length limit applies in the server's encoding, where a name can be longer.
        for channel in channels.iter().filter(|channel| !channel.is_ascii()) {
            let sql = format!("SELECT pg_catalog.octet_length({})", escape_literal(channel));
            let values = self.run_command(&sql, context)?;
            if let Some(length) = values.first().and_then(|length| length.parse().ok()) {
                validate_channel_length(channel, length)?;
            }
        }
        let build_sql = |channel: &String| format!("LISTEN {};", escape_identifier(channel));
        self.run_command(&channels.iter().map(build_sql).collect::<String>(), context).map(drop)
    }

    fn run_or_disconnect(&mut self, sql: &str, context: &CallContext) {
        if let Err(error) = self.run_command(sql, context) {
            self.record_failure(&error);
        }
    }

    /// Does nothing while there is no connection.
    fn run_command(&mut self, sql: &str, context: &CallContext) -> Result<Vec<String>> {
        let Some(ListenerConnection { lease, socket }) = &mut self.connection else {
            return Ok(Vec::new());
        };
        let session = lease.session();
        let push = |messages: &[u8]| self.queue.push_notifications(messages);
        let result =
            session.run_monitored(sql, (&self.poller, socket), context, Duration::ZERO, push);
        self.ping_at = Instant::now() + PING_INTERVAL;
        if let Err(error) = &result
            && session.connection().check().is_err()
        {
            self.queue
                .push_notifications(&session.connection().protocol_mut().take_notifications());
            self.record_failure(error);
        }
        result
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.disconnect();
    }
}

fn validate_channel(channel: &str) -> Result<()> {
    if channel.contains('\0') {
        return Err(Error::usage(format!("channel {channel:?} contains a NUL character")));
    }
    validate_channel_length(channel, channel.len())
}

fn validate_channel_length(channel: &str, length: usize) -> Result<()> {
    if (1..=MAX_CHANNEL_LENGTH).contains(&length) {
        return Ok(());
    }
    Err(Error::usage(format!(
        "channel {channel:?} is {length} bytes long; it must be 1 to {MAX_CHANNEL_LENGTH} bytes"
    )))
}
