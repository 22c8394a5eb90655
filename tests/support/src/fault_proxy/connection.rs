//! One proxied connection: forwarding, counting and fault injection.

use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::direction::Direction;

/// Bytes 4 to 7 of a CancelRequest, where a StartupMessage has the protocol version.
const CANCEL_REQUEST_CODE: [u8; 4] = 80_877_102_u32.to_be_bytes();

/// The faults that apply to every connection.
#[derive(Default)]
pub struct FaultRules {
    pub response_delay: Duration,
    pub cancel_delay: Duration,
    pub close_on_response_to: Option<Vec<u8>>,
    pub pause_after: Option<Vec<u8>>,
}

/// Totals over all connections.
#[derive(Default)]
pub struct Counters {
    pub connection_count: usize,
    pub cancel_request_count: usize,
    pub round_trip_count: usize,
    pub recording: Option<Vec<u8>>,
}

/// Which sockets of a connection `poll` reported as ready.
#[derive(Clone, Copy)]
pub struct Ready {
    pub client: bool,
    pub server: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Neither,
    Client,
    Server,
}

#[derive(Clone, Copy, PartialEq)]
enum ResponseAction {
    Forward,
    Discard,
    Close,
}

pub struct ProxiedConnection {
    pub is_paused: bool,
    client: TcpStream,
    server: TcpStream,
    requests: Direction,
    responses: Direction,
    last_sender: Side,
    response_action: ResponseAction,
    is_closed: bool,
}

impl ProxiedConnection {
    pub fn new(client: TcpStream, server: TcpStream) -> ProxiedConnection {
        for socket in [&client, &server] {
            socket.set_nonblocking(true).unwrap();
            // On some systems this fails if the peer has already closed the socket, which is
            // harmless.
            let _ = socket.set_nodelay(true);
        }
        ProxiedConnection {
            is_paused: false,
            client,
            server,
            requests: Direction::default(),
            responses: Direction::default(),
            last_sender: Side::Neither,
            response_action: ResponseAction::Forward,
            is_closed: false,
        }
    }

    pub fn drop_responses(&mut self) {
        self.response_action = ResponseAction::Discard;
    }

    pub fn is_finished(&self) -> bool {
        self.is_closed || (self.requests.is_finished() && self.responses.is_finished())
    }

    /// The poll flags for the client socket and for the server socket.
    pub fn interests(&self) -> [(BorrowedFd<'_>, PollFlags); 2] {
        let interest = |inbound: &Direction, outbound: &Direction| {
            let mut interest = PollFlags::empty();
            interest.set(PollFlags::IN, !self.is_paused && inbound.can_read());
            interest.set(PollFlags::OUT, !self.is_paused && outbound.is_blocked());
            interest
        };
        [
            (self.client.as_fd(), interest(&self.requests, &self.responses)),
            (self.server.as_fd(), interest(&self.responses, &self.requests)),
        ]
    }

    pub fn next_due(&self) -> Option<Instant> {
        let due_times = [self.requests.next_due(), self.responses.next_due()];
        due_times.into_iter().flatten().min().filter(|_| !self.is_paused)
    }

    /// Reads from the sockets in `ready`, applies `rules`, and writes the chunks that are due.
    pub fn advance(
        &mut self,
        ready: Ready,
        buffer: &mut [u8],
        rules: &mut FaultRules,
        counters: &mut Counters,
    ) {
        if self.is_paused {
            return;
        }
        if ready.server
            && let Some(bytes) = self.responses.read(&self.server, buffer)
        {
            self.handle_response(bytes, rules);
        }
        if ready.client
            && let Some(bytes) = self.requests.read(&self.client, buffer)
        {
            self.handle_request(bytes, rules, counters);
        }
        self.requests.write_due(&self.server);
        if self.responses.write_due(&self.client) > 0 {
            self.last_sender = Side::Server;
        }
    }

    fn handle_request(&mut self, bytes: &[u8], rules: &mut FaultRules, counters: &mut Counters) {
        if bytes.is_empty() {
            return self.requests.push(bytes, Duration::ZERO);
        }
        let mut delay = Duration::ZERO;
        match self.last_sender {
            Side::Neither if bytes.get(4..8) == Some(&CANCEL_REQUEST_CODE) => {
                counters.cancel_request_count += 1;
                delay = rules.cancel_delay;
            }
            Side::Server => counters.round_trip_count += 1,
            Side::Neither | Side::Client => {}
        }
        self.last_sender = Side::Client;
        if let Some(recording) = &mut counters.recording {
            recording.extend_from_slice(bytes);
        }
        let matched = rules.close_on_response_to.take_if(|marker| contains_marker(bytes, marker));
        if matched.is_some() {
            self.response_action = ResponseAction::Close;
        }
        self.is_paused =
            rules.pause_after.take_if(|marker| contains_marker(bytes, marker)).is_some();
        self.requests.push(bytes, delay);
    }

    fn handle_response(&mut self, bytes: &[u8], rules: &FaultRules) {
        match self.response_action {
            ResponseAction::Close => self.is_closed = true,
            ResponseAction::Discard if !bytes.is_empty() => {}
            ResponseAction::Forward | ResponseAction::Discard => {
                self.responses.push(bytes, rules.response_delay)
            }
        }
    }
}

fn contains_marker(bytes: &[u8], marker: &[u8]) -> bool {
    marker.is_empty() || bytes.windows(marker.len()).any(|window| window == marker)
}
