//! A listener's events, and the bounded queue that never drops one silently.

use std::collections::VecDeque;

use crossbeam_channel::{Receiver, Sender};

use crate::protocol::message::{Message, decode_text, split_string};

/// A notification is dropped while the queue has this many events, or this many payload bytes.
const MAX_EVENT_COUNT: usize = 8192;
const MAX_PAYLOAD_BYTES: usize = 8 << 20;

/// One `Reconnected` and one `Overflowed` can follow the last notification.
const RESERVED_EVENT_COUNT: usize = 2;

/// What a [`Listener`](crate::Listener) delivers.
///
/// After `Reconnected` or `Overflowed`, read the state that the notifications describe again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenerEvent {
    /// A committed `NOTIFY` on one of the listener's channels.
    Notification(Notification),
    /// The connection was lost, so notifications may be missing. The server has acknowledged
    /// `LISTEN` for every channel on a new connection.
    Reconnected,
    /// Notifications were dropped because the queue was full.
    Overflowed,
}

/// The contents of one `NOTIFY`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    channel: String,
    payload: String,
    process_id: i32,
}

impl Notification {
    /// The channel's name, without quotes.
    pub fn channel(&self) -> &str {
        &self.channel
    }

    /// The payload, which is empty if the sender gave none.
    pub fn payload(&self) -> &str {
        &self.payload
    }

    /// The sender's `pg_backend_pid()`.
    pub fn process_id(&self) -> i32 {
        self.process_id
    }

    fn parse(message: Message<'_>) -> Option<Notification> {
        let (process_id, strings) = message.body().split_first_chunk()?;
        let (channel, rest) = split_string(strings);
        Some(Notification {
            channel: decode_text(channel).to_owned(),
            payload: decode_text(split_string(rest).0).to_owned(),
            process_id: i32::from_be_bytes(*process_id),
        })
    }
}

/// The only sender of a listener's channel. It never blocks.
pub(super) struct EventQueue {
    sender: Sender<ListenerEvent>,
    /// The payload length of each event that may not have been received, oldest first.
    payload_lengths: VecDeque<usize>,
    payload_bytes: usize,
    /// The `Reconnected` and `Overflowed` events at the end of the queue.
    trailing_gaps: Vec<ListenerEvent>,
}

impl EventQueue {
    pub(super) fn new() -> (EventQueue, Receiver<ListenerEvent>) {
        let (sender, receiver) = crossbeam_channel::bounded(MAX_EVENT_COUNT + RESERVED_EVENT_COUNT);
        let (payload_lengths, trailing_gaps) = Default::default();
        (EventQueue { sender, payload_lengths, payload_bytes: 0, trailing_gaps }, receiver)
    }

    /// Queues each NotificationResponse in `messages`, or else reports that it was dropped.
    pub(super) fn push_notifications(&mut self, messages: &[u8]) {
        for notification in Message::iter(messages).filter_map(Notification::parse) {
            self.remove_received();
            let length = notification.payload.len();
            if self.payload_lengths.len() >= MAX_EVENT_COUNT
                || self.payload_bytes >= MAX_PAYLOAD_BYTES
            {
                self.push_gap(ListenerEvent::Overflowed);
            } else {
                self.trailing_gaps.clear();
                self.send(ListenerEvent::Notification(notification), length);
            }
        }
    }

    /// Queues `event`, unless an equal one follows the last notification and has not been received.
    pub(super) fn push_gap(&mut self, event: ListenerEvent) {
        self.remove_received();
        if !self.trailing_gaps.contains(&event) {
            self.trailing_gaps.push(event.clone());
            self.send(event, 0);
        }
    }

    fn send(&mut self, event: ListenerEvent, payload_length: usize) {
        self.payload_lengths.push_back(payload_length);
        self.payload_bytes += payload_length;
        // The channel has capacity, so this fails only if there is no receiver.
        _ = self.sender.send(event);
    }

    fn remove_received(&mut self) {
        let queued_count = self.sender.len();
        let received_count = self.payload_lengths.len() - queued_count;
        self.payload_bytes -= self.payload_lengths.drain(..received_count).sum::<usize>();
        self.trailing_gaps.drain(..self.trailing_gaps.len().saturating_sub(queued_count));
    }
}
