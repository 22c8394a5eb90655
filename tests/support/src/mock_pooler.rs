//! A loopback proxy that parses messages, to imitate the behavior of hosted connection poolers.
//!
//! Like those poolers, it reports a process ID that differs from the backend's. It declines TLS.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use crate::messages::{build_error_response, build_message};

const SSL_REQUEST_CODE: [u8; 4] = 80877103_u32.to_be_bytes();
const CANCEL_REQUEST_CODE: [u8; 4] = 80877102_u32.to_be_bytes();
/// Flips a bit in the most significant byte of a process ID.
const PROCESS_ID_MASK: u8 = 0x40;

#[derive(Debug, Default)]
struct State {
    is_stopped: bool,
    omits_backend_key: bool,
    login_error: Vec<u8>,
    pending_login_error_count: usize,
    failure_marker: Vec<u8>,
    failure_response: Vec<u8>,
    pending_failure_count: usize,
    failure_count: usize,
    queued_cancel_requests: Vec<Vec<u8>>,
}

/// Closes each cancel connection immediately, and queues its request until
/// `forward_cancel_requests`. Dropping the pooler closes its listener.
#[derive(Debug)]
pub struct MockPooler {
    port: u16,
    target_port: u16,
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

impl MockPooler {
    /// Forwards a new port to `target_port`, both on 127.0.0.1, with one backend for each client.
    pub fn start(target_port: u16) -> MockPooler {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State::default()));
        let shared_state = Arc::clone(&state);
        let thread = thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared_state.lock().unwrap().is_stopped {
                    return;
                }
                let state = Arc::clone(&shared_state);
                thread::spawn(move || serve_client(&client, target_port, &state));
            }
        });
        MockPooler { port, target_port, state, thread: Some(thread) }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Sends no BackendKeyData on new connections.
    pub fn omit_backend_key(&self) {
        self.lock_state().omits_backend_key = true;
    }

    /// Answers the next `count` startup messages with a FATAL error of `code` and `message`.
    pub fn reject_logins(&self, count: usize, code: &str, message: &str) {
        let fields = format!("SFATAL\0VFATAL\0C{code}\0M{message}\0\0");
        let mut state = self.lock_state();
        state.login_error = build_message(b'E', fields.as_bytes());
        state.pending_login_error_count = count;
    }

    /// Lets the server complete the next `count` requests that contain `marker`, discards the
    /// responses, and closes each connection. With `fatal_code`, it first sends a FATAL error.
    pub fn fail_requests(&self, count: usize, marker: &str, fatal_code: Option<&str>) {
        let mut state = self.lock_state();
        state.failure_marker = marker.into();
        state.failure_response =
            fatal_code.map(|code| build_error_response("FATAL", code)).unwrap_or_default();
        state.pending_failure_count = count;
    }

    /// The number of requests that `fail_requests` has matched.
    pub fn failure_count(&self) -> usize {
        self.lock_state().failure_count
    }

    pub fn queued_cancel_request_count(&self) -> usize {
        self.lock_state().queued_cancel_requests.len()
    }

    /// Sends the queued cancel requests, and waits until the server has processed them.
    pub fn forward_cancel_requests(&self) {
        let requests = std::mem::take(&mut self.lock_state().queued_cancel_requests);
        for request in requests {
            let mut server = connect_loopback(self.target_port).unwrap();
            server.write_all(&request).unwrap();
            server.read_to_end(&mut Vec::new()).unwrap();
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for MockPooler {
    fn drop(&mut self) {
        // Connects before it sets the flag, so that the listener is still bound to the port.
        let mut state = self.state.lock().unwrap();
        let wakeup = connect_loopback(self.port);
        state.is_stopped = true;
        drop(state);
        if let (Ok(_), Some(thread)) = (wakeup, self.thread.take()) {
            _ = thread.join();
        }
    }
}

fn connect_loopback(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Reads one message whose length field is at `length_offset`: 0 at startup, otherwise 1.
fn read_message(mut source: &TcpStream, length_offset: usize) -> io::Result<Vec<u8>> {
    let mut message = vec![0; length_offset + 4];
    source.read_exact(&mut message)?;
    let length = u32::from_be_bytes(message[length_offset..].try_into().unwrap());
    source.take(u64::from(length) - 4).read_to_end(&mut message)?;
    Ok(message)
}

fn serve_client(mut client: &TcpStream, target_port: u16, state: &Mutex<State>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut startup = read_message(client, 0)?;
    if startup[4..].starts_with(&SSL_REQUEST_CODE) {
        client.write_all(b"N")?;
        startup = read_message(client, 0)?;
    }
    {
        let mut state = state.lock().unwrap();
        if startup[4..].starts_with(&CANCEL_REQUEST_CODE) {
            startup[8] ^= PROCESS_ID_MASK;
            state.queued_cancel_requests.push(startup);
            return Ok(());
        }
        if state.pending_login_error_count > 0 {
            state.pending_login_error_count -= 1;
            return client.write_all(&state.login_error);
        }
    }
    let mut server = connect_loopback(target_port)?;
    server.write_all(&startup)?;
    let is_failing = AtomicBool::new(false);
    let close_both = |_: io::Result<()>| {
        _ = client.shutdown(Shutdown::Both);
        _ = server.shutdown(Shutdown::Both);
    };
    thread::scope(|scope| {
        scope.spawn(|| close_both(forward_requests(client, &server, state, &is_failing)));
        close_both(forward_responses(&server, client, state, &is_failing));
    });
    Ok(())
}

fn forward_requests(
    client: &TcpStream,
    mut server: &TcpStream,
    state: &Mutex<State>,
    is_failing: &AtomicBool,
) -> io::Result<()> {
    loop {
        let message = read_message(client, 1)?;
        let mut state = state.lock().unwrap();
        let marker = &state.failure_marker;
        if state.pending_failure_count > 0
            && message.windows(marker.len()).any(|window| window == marker)
            && !is_failing.swap(true, Ordering::SeqCst)
        {
            state.pending_failure_count -= 1;
            state.failure_count += 1;
        }
        drop(state);
        server.write_all(&message)?;
    }
}

fn forward_responses(
    server: &TcpStream,
    mut client: &TcpStream,
    state: &Mutex<State>,
    is_failing: &AtomicBool,
) -> io::Result<()> {
    loop {
        let mut message = read_message(server, 1)?;
        match (message[0], is_failing.load(Ordering::SeqCst)) {
            (b'Z', true) => return client.write_all(&state.lock().unwrap().failure_response),
            (_, true) => continue,
            (b'K', _) if state.lock().unwrap().omits_backend_key => continue,
            (b'K', _) => message[5] ^= PROCESS_ID_MASK,
            _ => {}
        }
        client.write_all(&message)?;
    }
}
