use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use example_support::BankClient;
use rustix::process::Signal;

use test_support::{Cluster, TestDb, wait_until};

use super::{Program, hold_locks, run_demo, wait_until_blocked};
use crate::assertions::assert_contains;

const LOCK_ACCOUNT_1: &str = "SELECT FROM bank.accounts WHERE id = 1 FOR UPDATE";
const LONG_DEADLINE_ARGS: [&str; 2] = ["--deadline-ms", "60000"];

struct Service {
    program: Program,
    url: String,
}

impl Service {
    fn start(database_url: &str, args: &[&str]) -> Service {
        let args = [&["--listen", "127.0.0.1:0", "--schema", "bank"], args].concat();
        let mut program = Program::start("server", database_url, &args);
        Service { url: program.wait_for_output("listening on "), program }
    }

    fn acme(&self) -> BankClient {
        BankClient::new(&self.url, "acme")
    }

    #[cfg(feature = "prometheus")]
    fn wait_for_metric(&self, name: &str, value: u32) {
        let line = format!("\n{name}{{db_name=\"bank\"}} {value}\n");
        wait_until(&line, || self.acme().get("/metrics").unwrap().1.contains(&line));
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect(self.url.trim_start_matches("http://")).unwrap()
    }
}

fn get_balance(db: &TestDb, id: i64) -> i64 {
    db.query_scalar(&format!("SELECT cents FROM bank.accounts WHERE id = {id}"))
}

#[test]
fn demo_prints_load_report() {
    let output = run_demo("server");
    for text in
        ["connection budget", "p99", "pool wait", "rejected", "The total balance is unchanged"]
    {
        assert_contains(&output, &[text]);
    }
}

#[test]
fn tenant_sees_only_own_accounts_for_any_database_user() {
    for is_superuser in [true, false] {
        let db = TestDb::new();
        let role = db.create_role();
        db.execute(&format!("CREATE SCHEMA bank AUTHORIZATION {}", role.name));
        let url = if is_superuser { db.url() } else { db.url_for_role(&role) };
        // With one connection, each tenant gets the session that the other has just used.
        let service = Service::start(&url, &[LONG_DEADLINE_ARGS, ["--connections", "1"]].concat());
        let (acme, globex) = (service.acme(), BankClient::new(&service.url, "globex"));

        assert_eq!(acme.get("/accounts/1").unwrap().0, 200);
        assert_eq!(globex.get("/accounts/1").unwrap().0, 404);
        assert_eq!(globex.transfer(1, 101, 5).unwrap().0, 404);
        assert_eq!(globex.transfer(102, 101, 5).unwrap().0, 200);
        assert_eq!(acme.get("/accounts").unwrap().1.matches("\"id\"").count(), 100);
        assert_eq!(BankClient::new(&service.url, "o'hara").get("/accounts").unwrap().1, "[]");
        assert_eq!([get_balance(&db, 1), get_balance(&db, 101)], [100_000, 100_005]);
    }
}

#[test]
fn invalid_transfer_is_rejected_with_cause() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &LONG_DEADLINE_ARGS);
    for ((from, to, amount), status, cause) in [
        ((1, 2, -5), 400, "cents must be a positive integer"),
        ((1, 1, 5), 400, "must differ"),
        ((1, 999, 5), 404, "no such account"),
        ((1, 2, i64::MAX), 409, "insufficient funds"),
    ] {
        let response = service.acme().transfer(from, to, amount).unwrap();
        assert_eq!(response.0, status);
        assert_contains(&response.1, &[cause]);
    }
    assert_eq!(get_balance(&db, 1), 100_000);
}

#[test]
fn transfers_in_opposite_directions_do_not_deadlock() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &LONG_DEADLINE_ARGS);
    thread::scope(|scope| {
        for (from, to) in [(1, 2), (2, 1)].repeat(4) {
            let acme = service.acme();
            scope.spawn(move || {
                (0..20).for_each(|_| assert_eq!(acme.transfer(from, to, from).unwrap().0, 200));
            });
        }
    });
    assert_eq!([get_balance(&db, 1), get_balance(&db, 2)], [100_080, 99_920]);
}

#[cfg(feature = "prometheus")]
#[test]
fn full_wait_queue_returns_503_while_metrics_respond() {
    let db = TestDb::new();
    let args = [LONG_DEADLINE_ARGS, ["--connections", "1"], ["--max-waiters", "1"]].concat();
    let service = Service::start(&db.url(), &args);
    thread::scope(|scope| {
        let lock = hold_locks(&db, LOCK_ACCOUNT_1);
        let running = scope.spawn(|| service.acme().transfer(1, 2, 5).unwrap().0);
        wait_until_blocked(&db);
        let waiting = scope.spawn(|| service.acme().transfer(3, 4, 5).unwrap().0);
        service.wait_for_metric("millpond_waiting", 1);

        assert_eq!(service.acme().transfer(5, 6, 5).unwrap().0, 503);
        service.wait_for_metric("millpond_overload_refusals_total", 1);
        service.wait_for_metric("go_sql_in_use_connections", 1);
        drop(lock);
        assert_eq!([running.join().unwrap(), waiting.join().unwrap()], [200, 200]);
    });
    assert_eq!(get_balance(&db, 5), 100_000);
}

#[test]
fn transfer_past_deadline_returns_504_and_rolls_back() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &["--deadline-ms", "500", "--connections", "1"]);
    let lock = hold_locks(&db, LOCK_ACCOUNT_1);
    assert_eq!(service.acme().transfer(1, 2, 5).unwrap().0, 504);
    wait_until("the statement ends", || db.count_backends_where("state = 'active'") == 0);
    drop(lock);
    wait_until("the service responds with 200", || {
        service.acme().get("/accounts/1").unwrap().0 == 200
    });
    assert_eq!(get_balance(&db, 1), 100_000);
}

#[test]
fn shutdown_completes_active_requests_rejects_new_ones_and_drops_role() {
    // Roles are cluster-wide, so counting them requires a dedicated cluster.
    let cluster = Cluster::start();
    let db = TestDb::on(&cluster);
    let roles =
        || db.query_scalar::<i64>("SELECT count(*) FROM pg_roles WHERE rolname ~ '^millpond'");
    let mut service = Service::start(&db.url(), &LONG_DEADLINE_ARGS);
    assert_eq!(roles(), 1);

    let (lock, acme) = (hold_locks(&db, LOCK_ACCOUNT_1), service.acme());
    let running = thread::spawn(move || acme.transfer(1, 2, 5).unwrap().0);
    wait_until_blocked(&db);
    service.program.send_signal(Signal::TERM);
    assert_eq!(service.program.wait_for_output("requests in progress: "), "1");
    assert_eq!(service.acme().transfer(3, 4, 5).unwrap().0, 503);

    drop(lock);
    assert_eq!(running.join().unwrap(), 200);
    assert_contains(&service.program.wait_for_success(), &["stopped: open 0/8"]);
    assert_eq!((get_balance(&db, 1), get_balance(&db, 3), roles()), (99_995, 100_000, 0));
}

#[test]
fn stalled_request_body_does_not_block_shutdown() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &["--deadline-ms", "100"]);
    let mut stalled = service.connect();
    let head = "POST /transfers HTTP/1.1\r\nContent-Length: 50\r\nExpect: 100-continue\r\n\r\n";
    stalled.write_all(head.as_bytes()).unwrap();
    stalled.peek(&mut [0]).unwrap();

    service.program.send_signal(Signal::TERM);
    assert_contains(&service.program.wait_for_success(), &["requests in progress: 1"]);
}

#[cfg(feature = "prometheus")]
#[test]
fn large_response_on_keep_alive_connection_is_not_delayed() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &LONG_DEADLINE_ARGS);
    let acme = service.acme();
    let mut latencies: Vec<_> = (0..40)
        .map(|_| test_support::measure_duration(|| acme.get("/metrics").unwrap()).1)
        .collect();
    latencies.sort();
    // With Nagle's algorithm, all but the first few wait 40 ms for a delayed ACK.
    assert!(latencies[8] < Duration::from_millis(35), "{latencies:?}");
}

#[test]
fn burst_of_keep_alive_connections_is_fully_served() {
    let db = TestDb::new();
    let service = Service::start(&db.url(), &LONG_DEADLINE_ARGS);
    let streams: Vec<TcpStream> = (0..64).map(|_| service.connect()).collect();
    for mut stream in &streams {
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        assert_eq!(stream.peek(&mut [0]).unwrap(), 1);
    }
}
