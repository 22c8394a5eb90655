//! The proxy's thread, which accepts connections, forwards data and executes commands.

use std::io::Read;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::connection::{Counters, FaultRules, ProxiedConnection, Ready};

pub type Command = Box<dyn FnOnce(&mut EventLoop) + Send>;

pub struct EventLoop {
    pub port: u16,
    pub target_port: u16,
    pub connections: Vec<ProxiedConnection>,
    pub rules: FaultRules,
    pub counters: Counters,
    pub pause_new_connections: bool,
    pub pending_stall_count: usize,
    stalled_sockets: Vec<TcpStream>,
    listener: Socket,
    listening: bool,
}

/// The readiness that one `poll` call reported.
struct Wakeup {
    has_command: bool,
    has_new_connection: bool,
    connections: Vec<Ready>,
}

impl EventLoop {
    pub fn new(target_port: u16) -> EventLoop {
        let listener = bind(0);
        let mut event_loop = EventLoop {
            port: listener.local_addr().unwrap().as_socket().unwrap().port(),
            target_port,
            connections: Vec::new(),
            rules: FaultRules::default(),
            counters: Counters::default(),
            pause_new_connections: false,
            pending_stall_count: 0,
            stalled_sockets: Vec::new(),
            listener,
            listening: false,
        };
        event_loop.listen();
        event_loop
    }

    /// Runs until EOF on `wakeup_reader`. Each byte read from it signals one entry in `commands`.
    pub fn run(mut self, mut wakeup_reader: &UnixStream, commands: &Receiver<Command>) {
        let mut buffer = vec![0; 256 * 1024];
        loop {
            let wakeup = self.poll_sockets(wakeup_reader);
            for (connection, ready) in self.connections.iter_mut().zip(wakeup.connections) {
                connection.advance(ready, &mut buffer, &mut self.rules, &mut self.counters);
            }
            self.connections.retain(|connection| !connection.is_finished());
            if wakeup.has_new_connection {
                self.accept();
            }
            // Commands run last, so that a counter includes all data sent before it was queried.
            if wakeup.has_command {
                if wakeup_reader.read_exact(&mut [0]).is_err() {
                    return;
                }
                commands.recv().unwrap()(&mut self);
            }
        }
    }

    /// Blocks until a socket is ready or a delayed chunk is due.
    fn poll_sockets(&self, wakeup_reader: &UnixStream) -> Wakeup {
        let mut sockets = Vec::new();
        // A socket with no interest is omitted, because `poll` always reports POLLHUP.
        let mut register_socket = |socket, interest: PollFlags| {
            (!interest.is_empty()).then(|| {
                sockets.push(PollFd::from_borrowed_fd(socket, interest));
                sockets.len() - 1
            })
        };
        let wakeup_index = register_socket(wakeup_reader.as_fd(), PollFlags::IN);
        let listener_index =
            self.listening.then(|| register_socket(self.listener.as_fd(), PollFlags::IN)).flatten();
        let connections: Vec<_> = (self.connections.iter())
            .map(|connection| {
                connection.interests().map(|(socket, interest)| register_socket(socket, interest))
            })
            .collect();

        let next_due = self.connections.iter().filter_map(ProxiedConnection::next_due).min();
        let timeout = next_due
            .map(|due| Timespec::try_from(due.saturating_duration_since(Instant::now())).unwrap());
        match poll(&mut sockets, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => panic!("poll failed in the proxy thread: {error}"),
        }

        let is_ready =
            |index: Option<usize>| index.is_some_and(|i| !sockets[i].revents().is_empty());
        let ready =
            |[client, server]: [_; 2]| Ready { client: is_ready(client), server: is_ready(server) };
        Wakeup {
            has_command: is_ready(wakeup_index),
            has_new_connection: is_ready(listener_index),
            connections: connections.into_iter().map(ready).collect(),
        }
    }

    fn accept(&mut self) {
        while let Ok((client, _)) = self.listener.accept() {
            self.counters.connection_count += 1;
            if self.pending_stall_count > 0 {
                self.pending_stall_count -= 1;
                self.stalled_sockets.push(client.into());
            } else if let Ok(server) = TcpStream::connect(loopback_address(self.target_port)) {
                let mut connection = ProxiedConnection::new(client.into(), server);
                connection.is_paused = self.pause_new_connections;
                self.connections.push(connection);
            } else if self.pause_new_connections {
                // A paused proxy must not reveal that the server is down.
                self.stalled_sockets.push(client.into());
            }
        }
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        for connection in &mut self.connections {
            connection.is_paused = is_paused;
        }
    }

    pub fn close_all(&mut self) {
        self.connections.clear();
        self.stalled_sockets.clear();
    }

    pub fn listen(&mut self) {
        self.listener.listen(1024).unwrap();
        self.listening = true;
    }

    /// Rebinds without listening, which rejects connections and keeps the port reserved.
    pub fn stop_listening(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
        self.listener = bind(self.port);
        self.listening = false;
    }
}

fn loopback_address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn bind(port: u16) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.bind(&loopback_address(port).into()).unwrap();
    socket
}
