//! A loopback TCP proxy that simulates a slow or failing network.
//!
//! One thread runs the `event_loop` for all connections. Each method executes on that thread and
//! waits for the result, so a fault is active when its method returns.

mod connection;
mod direction;
mod event_loop;

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use event_loop::{Command, EventLoop};

/// Dropping the proxy closes its connections and joins its thread.
#[derive(Debug)]
pub struct FaultProxy {
    port: u16,
    commands: mpsc::Sender<Command>,
    wakeup_writer: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl FaultProxy {
    /// Forwards a new port to `target_port`, both on 127.0.0.1.
    ///
    /// While the target is down, a connection is accepted and then closed.
    pub fn start(target_port: u16) -> FaultProxy {
        let (wakeup_writer, wakeup_reader) = UnixStream::pair().unwrap();
        let (commands, command_receiver) = mpsc::channel();
        let event_loop = EventLoop::new(target_port);
        FaultProxy {
            port: event_loop.port,
            commands,
            wakeup_writer,
            thread: Some(thread::spawn(move || event_loop.run(&wakeup_reader, &command_receiver))),
        }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Delays each response by `delay`. Throughput is not limited.
    pub fn delay_responses(&self, delay: Duration) {
        self.run_command(move |event_loop| event_loop.rules.response_delay = delay);
    }

    /// Keeps every connection open, new ones too, and forwards nothing until `resume`.
    pub fn pause(&self) {
        self.run_command(|event_loop| {
            event_loop.pause_new_connections = true;
            event_loop.set_paused(true);
        });
    }

    /// Pauses the open connections. New connections are forwarded normally.
    pub fn pause_existing(&self) {
        self.run_command(|event_loop| event_loop.set_paused(true));
    }

    /// Forwards the next request that contains `marker`, and then pauses its connection.
    pub fn pause_after(&self, marker: &str) {
        let marker = marker.as_bytes().to_vec();
        self.run_command(|event_loop| event_loop.rules.pause_after = Some(marker));
    }

    /// Resumes forwarding on all connections, starting with the buffered data.
    pub fn resume(&self) {
        self.run_command(|event_loop| {
            event_loop.pause_new_connections = false;
            event_loop.set_paused(false);
        });
    }

    /// Makes the open connections discard responses. Requests are still forwarded.
    pub fn drop_responses(&self) {
        self.run_command(|event_loop| {
            event_loop
                .connections
                .iter_mut()
                .for_each(connection::ProxiedConnection::drop_responses)
        });
    }

    /// Forwards the next request, and closes its connection when the response arrives.
    pub fn close_on_next_response(&self) {
        self.close_on_response_to("");
    }

    /// Forwards the next request that contains `marker`, such as `COMMIT` or a parameter value, and
    /// closes its connection when the response arrives.
    pub fn close_on_response_to(&self, marker: &str) {
        let marker = marker.as_bytes().to_vec();
        self.run_command(|event_loop| event_loop.rules.close_on_response_to = Some(marker));
    }

    /// Closes both ends of every connection that is open now.
    pub fn close_all(&self) {
        self.run_command(EventLoop::close_all);
    }

    /// Accepts the next connection but never responds on it. Later connections are forwarded.
    pub fn stall_next_connection(&self) {
        self.run_command(|event_loop| event_loop.pending_stall_count += 1);
    }

    /// Makes new connections fail with `ECONNREFUSED` until `accept_connections`.
    pub fn reject_connections(&self) {
        self.run_command(EventLoop::stop_listening);
    }

    pub fn accept_connections(&self) {
        self.run_command(EventLoop::listen);
    }

    /// Delays each new CancelRequest by `delay`. The proxy cannot detect one that is sent over TLS.
    pub fn delay_cancel_requests(&self, delay: Duration) {
        self.run_command(move |event_loop| event_loop.rules.cancel_delay = delay);
    }

    /// Forwards new connections to `target_port`. Open connections are not affected.
    pub fn set_target_port(&self, target_port: u16) {
        self.run_command(move |event_loop| event_loop.target_port = target_port);
    }

    /// The number of accepted connections, including cancel requests and stalled connections.
    pub fn connection_count(&self) -> usize {
        self.run_command(|event_loop| event_loop.counters.connection_count)
    }

    pub fn cancel_request_count(&self) -> usize {
        self.run_command(|event_loop| event_loop.counters.cancel_request_count)
    }

    /// The number of times that a client sent data after receiving data, over all connections.
    pub fn round_trip_count(&self) -> usize {
        self.run_command(|event_loop| event_loop.counters.round_trip_count)
    }

    /// Starts recording the bytes that clients send, and discards any earlier recording.
    pub fn start_recording(&self) {
        self.run_command(|event_loop| event_loop.counters.recording = Some(Vec::new()));
    }

    /// The bytes of all clients since `start_recording`, in order of arrival.
    pub fn recorded_bytes(&self) -> Vec<u8> {
        self.run_command(|event_loop| event_loop.counters.recording.clone())
            .expect("call `start_recording` first")
    }

    fn run_command<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut EventLoop) -> T + Send + 'static,
    ) -> T {
        let (result_sender, result_receiver) = mpsc::channel();
        let command: Command =
            Box::new(move |event_loop| result_sender.send(action(event_loop)).unwrap());
        self.commands.send(command).expect("the proxy thread has exited");
        (&self.wakeup_writer).write_all(&[0]).unwrap();
        result_receiver.recv().expect("the proxy thread has exited")
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        let _ = self.wakeup_writer.shutdown(std::net::Shutdown::Write);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
