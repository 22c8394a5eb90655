//! A mock server that completes startup and then sends malformed responses.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use millpond::postgres::fallible_iterator::FallibleIterator;
use millpond::{Config, Db, Error, ErrorKind, PoolMode, Result};

use super::ExecutionPath;
use crate::assertions::{LONG_TIMEOUT, assert_completes_within, assert_error_kind};
use test_support::messages::{
    build_data_row, build_error_response, build_message, build_named_row_description,
    build_row_description, corrupt_messages,
};
use test_support::wait_until;

const INT4: u32 = 23;
const PROTOCOL_3: [u8; 4] = [0, 3, 0, 0];

/// Maps the correct response messages of a batch to the bytes to send. `None` closes the
/// connection.
type Mutator = dyn Fn(Vec<Vec<u8>>, &mut Rng) -> Option<Vec<u8>> + Send + Sync;

struct MockServer {
    port: u16,
    is_finished: Arc<AtomicBool>,
    acceptor: Option<JoinHandle<()>>,
}

impl MockServer {
    fn start(mutator: Arc<Mutator>) -> MockServer {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (port, is_finished) = (listener.local_addr().unwrap().port(), Arc::default());
        let stop: Arc<AtomicBool> = Arc::clone(&is_finished);
        let acceptor = thread::spawn(move || {
            let clients = listener.incoming().take_while(|_| !stop.load(Ordering::SeqCst));
            for (seed, client) in (0..).zip(clients) {
                let mutator = Arc::clone(&mutator);
                thread::spawn(move || serve_client(client?, &*mutator, &mut Rng::with_seed(seed)));
            }
        });
        MockServer { port, is_finished, acceptor: Some(acceptor) }
    }

    fn open(&self, mode: PoolMode) -> Db {
        let url = format!("postgres://mock@127.0.0.1:{}/mock?sslmode=disable", self.port);
        let config = url.parse::<Config>().unwrap().pool_mode(mode);
        // The mock ignores cancel requests, so a longer grace period would only slow the test.
        Db::open_with(config.cancel_grace(Duration::from_millis(5))).unwrap()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.is_finished.store(true, Ordering::SeqCst);
        _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
        _ = self.acceptor.take().map(JoinHandle::join);
    }
}

fn read_body(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    client.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
    client.read_exact(&mut body).map(|()| body)
}

fn serve_client(mut client: TcpStream, mutator: &Mutator, rng: &mut Rng) -> io::Result<()> {
    client.set_nodelay(true)?;
    if !read_body(&mut client)?.starts_with(&PROTOCOL_3) {
        return Ok(());
    }
    let login =
        [build_message(b'R', &[0; 4]), build_message(b'K', &[0; 8]), build_message(b'Z', b"I")];
    client.write_all(&login.concat())?;
    let mut session = MockSession::default();
    // The validation query and the latency probe are part of connecting, and are not mutated.
    for _ in 0..2 {
        let probe_response = session.build_batch_response(&mut client)?;
        client.write_all(&probe_response.concat())?;
    }
    while let Some(bytes) = mutator(session.build_batch_response(&mut client)?, rng) {
        client.write_all(&bytes)?;
    }
    Ok(())
}

/// The protocol state of one client. Every statement except COPY and transaction control returns
/// three rows of one integer.
#[derive(Default)]
struct MockSession {
    is_in_transaction: bool,
    /// The SQL of each prepared statement, by name.
    statements: HashMap<String, String>,
    /// The SQL that the next Execute runs.
    sql: String,
}

impl MockSession {
    fn build_batch_response(&mut self, client: &mut TcpStream) -> io::Result<Vec<Vec<u8>>> {
        let mut responses = Vec::new();
        loop {
            let mut tag = [0];
            client.read_exact(&mut tag)?;
            let body = read_body(client)?;
            let mut strings = body
                .split(|&byte| byte == 0)
                .map(|bytes| String::from_utf8_lossy(bytes).into_owned());
            match tag[0] {
                b'P' => {
                    self.statements.insert(strings.next().unwrap(), strings.next().unwrap());
                    responses.push(build_message(b'1', b""));
                }
                b'B' => {
                    let name = strings.nth(1).unwrap();
                    self.sql = self.statements.get(&name).cloned().unwrap_or_default();
                    responses.push(build_message(b'2', b""));
                }
                b'C' => responses.push(build_message(b'3', b"")),
                b'D' if body[0] == b'S' => {
                    responses.extend([build_message(b't', &[0; 2]), build_row_description(INT4)])
                }
                b'D' => responses.push(build_row_description(INT4)),
                b'E' => responses.extend(self.build_result(&7_i32.to_be_bytes())),
                b'Q' => {
                    for sql in strings.next().unwrap().split(';') {
                        self.sql = sql.trim().to_owned();
                        responses.push(self.describe_script_statement());
                        responses.extend(self.build_result(b"7"));
                    }
                }
                _ => {}
            }
            if matches!(tag[0], b'S' | b'Q') {
                responses
                    .push(build_message(b'Z', if self.is_in_transaction { b"T" } else { b"I" }));
                return Ok(responses);
            }
        }
    }

    /// Returns a RowDescription whose column has the statement's quoted alias, if there is one.
    fn describe_script_statement(&self) -> Vec<u8> {
        match self.sql.strip_suffix('"').and_then(|sql| sql.rsplit_once('"')) {
            Some((_, alias)) => build_named_row_description(alias, INT4),
            None => build_row_description(INT4),
        }
    }

    fn build_result(&mut self, value: &[u8]) -> Vec<Vec<u8>> {
        let verb = self.sql.split(' ').next().unwrap().to_uppercase();
        if matches!(&*verb, "BEGIN" | "START" | "COMMIT" | "ROLLBACK") {
            self.is_in_transaction = matches!(&*verb, "BEGIN" | "START")
                || self.sql.ends_with("AND CHAIN")
                || self.sql.contains(" TO ");
            return vec![build_message(b'C', format!("{verb}\0").as_bytes())];
        }
        let mut responses = match self.sql.starts_with("COPY") {
            true => vec![
                build_message(b'H', &[0; 3]),
                build_message(b'd', b"7\n"),
                build_message(b'c', b""),
            ],
            false => vec![build_data_row(value); 3],
        };
        responses.push(build_message(b'C', b"SELECT 3\0"));
        responses
    }
}

fn read_rows(rows: Vec<millpond::postgres::Row>) -> Result<()> {
    rows.iter().try_for_each(|row| Ok(row.try_get::<_, i32>(0).map(drop)?))
}

const CALLS: [fn(&Db) -> Result<()>; 10] = [
    |db| read_rows(db.query("SELECT n", &[])?),
    |db| db.for_each_row("SELECT n", &[], |row| read_rows(vec![row])),
    |db| db.batch_execute("SELECT 1; SELECT 2"),
    |db| db.pipeline(&[("SELECT n", &[]), ("SELECT m", &[])]).map(drop),
    |db| db.execute_many("UPDATE t", [(), ()]).map(drop),
    |db| db.copy_out("COPY t TO STDOUT", io::sink()).map(drop),
    |db| db.transaction(|tx| tx.transaction(|inner| read_rows(inner.query("SELECT n", &[])?))),
    |db| ExecutionPath::RawInTx.execute(db, "UPDATE t", &[]).map(drop),
    |db| ExecutionPath::RawTx.execute(db, "UPDATE t", &[]).map(drop),
    |db| Ok(db.conn()?.client().query_raw("SELECT n", [0; 0])?.next().map(drop)?),
];

#[test]
fn every_call_succeeds_with_unmodified_mock_responses() {
    let mock = MockServer::start(Arc::new(|responses, _| Some(responses.concat())));
    for mode in [PoolMode::Session, PoolMode::Transaction] {
        let db = mock.open(mode).with_timeout(LONG_TIMEOUT);
        CALLS.iter().for_each(|call| call(&db).unwrap());
        assert_eq!(db.metrics().dials, 1);
    }
}

#[test]
fn corrupted_responses_cause_no_panic_deadline_overrun_or_slot_leak() {
    const TIMEOUT: Duration = Duration::from_millis(60);
    let corrupted_count = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&corrupted_count);
    let mock = MockServer::start(Arc::new(move |responses, rng| {
        if rng.u8(..3) > 0 {
            return Some(responses.concat());
        }
        count.fetch_add(1, Ordering::Relaxed);
        Some(corrupt_messages(responses, rng))
    }));
    thread::scope(|scope| {
        for call in CALLS {
            for mode in [PoolMode::Session, PoolMode::Transaction] {
                let (db, corrupted_count) =
                    (mock.open(mode).with_timeout(TIMEOUT), &corrupted_count);
                scope.spawn(move || {
                    while corrupted_count.load(Ordering::Relaxed) < 2000 {
                        let result = assert_completes_within(TIMEOUT, || call(&db));
                        let fragments = result.err().as_ref().map(Error::to_string);
                        assert!(!fragments.is_some_and(|fragments| fragments.contains("panicked")));
                        assert_eq!(db.loans(), []);
                    }
                    wait_until("all connections are released", || db.stats().in_use == 0);
                });
            }
        }
    });
}

#[test]
fn connection_failure_after_error_has_known_outcome_unless_error_is_from_pooler() {
    // A pooler synthesizes this error when it loses a backend, which may have committed.
    let pooler_error = build_message(b'E', b"SERROR\0C08P01\0Mserver conn crashed?\0\0");
    for (error_response, is_unknown) in
        [(build_error_response("ERROR", "23505"), false), (pooler_error, true)]
    {
        let mock = MockServer::start(Arc::new(move |_, _| {
            Some([&error_response[..], b"?\0\0\0\0"].concat())
        }));
        let result = mock.open(PoolMode::Session).batch_execute("UPDATE t");
        assert_eq!(
            assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown(),
            is_unknown
        );
    }
}

#[test]
fn retries_stop_when_server_closes_every_new_connection() {
    let mock = MockServer::start(Arc::new(|_, _| None));
    let db = mock.open(PoolMode::Session);
    // With a parameter, the first batch only describes the statement.
    let result = db.execute("UPDATE t SET n = $1", &[&1]);
    assert!(!assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
    assert_eq!((db.metrics().dials, db.stats().open_connections), (3, 0));
}

#[test]
fn new_write_without_parameters_is_not_retried_when_server_closes_connection() {
    let mock = MockServer::start(Arc::new(|_, _| None));
    let db = mock.open(PoolMode::Session);
    let result = db.execute("UPDATE t", &[]);
    assert!(assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
    assert_eq!((db.metrics().dials, db.stats().open_connections), (1, 0));
}
