//! Runs sample requests against the service, then a load test at two concurrency levels.

use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use example_support::BankClient;
use millpond::{Cancel, Db};

use crate::routes::App;
use crate::{bank, http};

const LOAD_TEST_DURATION: Duration = Duration::from_millis(1500);
/// A client's delay after a 503 response.
const RETRY_DELAY: Duration = Duration::from_millis(50);

pub fn run(app: &App, interrupt: &Cancel) -> Result<()> {
    let server = http::listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let (url, stop) = (format!("http://{}", server.server_addr()), Cancel::new());
    thread::scope(|scope| {
        let serving = scope.spawn(|| crate::serve(&server, app, &stop));
        let demo_result =
            run_sample_requests(app, &url).and_then(|()| print_load_report(app, &url, interrupt));
        stop.cancel();
        demo_result.and(serving.join().expect("the server panicked"))
    })
}

fn run_sample_requests(app: &App, url: &str) -> Result<()> {
    let (acme, globex) = (BankClient::new(url, "acme"), BankClient::new(url, "globex"));
    let print = |label: &str, (status, body): (u16, String)| println!("{label:44} {status} {body}");
    println!();
    print("acme moves 500 cents from account 1 to 2", acme.transfer(1, 2, 500)?);
    print("acme reads account 1", acme.get("/accounts/1")?);
    print("globex reads acme's account 1", globex.get("/accounts/1")?);
    print("acme overdraws account 1", acme.transfer(1, 2, 1_000_000)?);
    let blocked = app.bank.run_as_tenant(&app.db, "acme", |tx| {
        tx.execute("SELECT FROM accounts WHERE id = 1 FOR UPDATE", &[])?;
        Ok(acme.transfer(1, 2, 500))
    })?;
    print("acme moves money while account 1 is locked", blocked?);
    Ok(())
}

fn print_load_report(app: &App, url: &str, interrupt: &Cancel) -> Result<()> {
    let total = || {
        let accounts =
            app.bank.run_as_tenant(&app.db.with_cancel(interrupt), "acme", bank::list_accounts);
        accounts.map(|accounts| accounts.iter().map(|account| account.cents).sum::<i64>())
    };
    let initial_total = total()?;
    println!("\nTransfers on {} connections:", app.db.stats().max_open_connections);
    println!(
        "clients  done/s       p50       p95       p99  pool wait  rejected (503)  timeout (504)"
    );
    for client_count in [8, 96] {
        run_load_test(&app.db, url, client_count)?;
        ensure!(total()? == initial_total, "the total balance differs from {initial_total}");
    }
    println!(
        "Latencies are for successful transfers; pool wait is the mean per successful transfer."
    );
    println!("The total balance is unchanged.\n");
    Ok(())
}

/// Runs transfers from `client_count` threads, and prints one line of the load report.
fn run_load_test(db: &Db, url: &str, client_count: usize) -> Result<()> {
    let (start, before) = (Instant::now(), db.stats());
    let responses = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| transfer_until(url, start + LOAD_TEST_DURATION));
        let threads: Vec<_> = (0..client_count).map(spawn).collect();
        let responses = threads.into_iter().map(|thread| thread.join().expect("a client panicked"));
        responses.collect::<Result<Vec<_>>>()
    })?;
    let (elapsed, responses) = (start.elapsed(), responses.concat());

    let with_status = |expected| responses.iter().filter(move |(status, _)| *status == expected);
    let mut latencies: Vec<Duration> = with_status(200).map(|&(_, latency)| latency).collect();
    latencies.sort();
    let [p50, p95, p99] = [50, 95, 99]
        .map(|percent| latencies.get(latencies.len() * percent / 100).copied().unwrap_or_default());
    let rate = latencies.len() as f64 / elapsed.as_secs_f64();
    let wait = db.stats().since(&before).wait_duration.div_f64(latencies.len().max(1) as f64);
    let [rejected_count, timeout_count] = [503, 504].map(|status| with_status(status).count());
    println!(
        "{client_count:7} {rate:7.0} {p50:>9.1?} {p95:>9.1?} {p99:>9.1?} {wait:>10.1?} {rejected_count:15} {timeout_count:14}"
    );
    Ok(())
}

/// Sends transfers until `end`, and returns the status and latency of each.
fn transfer_until(url: &str, end: Instant) -> Result<Vec<(u16, Duration)>> {
    let (client, mut responses) = (BankClient::new(url, "acme"), Vec::new());
    while Instant::now() < end {
        let from = fastrand::i64(1..=100);
        let to = (from + fastrand::i64(0..99)) % 100 + 1;
        let start = Instant::now();
        let (status, body) = client.transfer(from, to, 1)?;
        responses.push((status, start.elapsed()));
        match status {
            503 => thread::sleep(RETRY_DELAY),
            _ => ensure!(
                matches!(status, 200 | 504),
                "unexpected transfer response: {status} {body}"
            ),
        }
    }
    Ok(responses)
}
