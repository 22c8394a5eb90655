//! Measures the time from sending NOTIFY to its delivery, for `Listener` and for libpq.
//!
//! It needs DATABASE_URL, a C compiler, `pkg-config` and libpq's headers. Each receiver is a child
//! process that prints "ready", and then one latency in nanoseconds per line.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, UNIX_EPOCH};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use millpond::{Db, ListenerEvent};

const ROUND_COUNT: usize = 15;
const NOTIFICATION_COUNT: usize = 500;

/// Long enough for the receiver to block again.
const SEND_INTERVAL: Duration = Duration::from_millis(1);

fn main() -> Result<()> {
    let url = env::var("DATABASE_URL").context("DATABASE_URL")?;
    let db = Db::open(&url)?;
    if let Some(mode @ ("recv" | "receiver")) = env::args().nth(1).as_deref() {
        return run_receiver(&db, mode == "receiver");
    }
    let mut commands = [
        ("libpq", Command::new(compile_baseline()?)),
        ("recv", Command::new(env::current_exe()?)),
        ("receiver", Command::new(env::current_exe()?)),
    ];
    commands[0].1.args([url, NOTIFICATION_COUNT.to_string()]);
    for (mode, command) in &mut commands[1..] {
        command.arg(mode);
    }
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..ROUND_COUNT {
        for ((_, command), latencies) in commands.iter_mut().zip(&mut samples) {
            latencies.extend(measure_round(&db, command)?);
        }
    }
    samples.iter_mut().for_each(|latencies| latencies.sort_by(f64::total_cmp));
    let get_percentile =
        |latencies: &[f64], percent: usize| latencies[latencies.len() * percent / 100] / 1000.0;
    for ((name, _), latencies) in commands.iter().zip(&samples) {
        let (median, p99) = (get_percentile(latencies, 50), get_percentile(latencies, 99));
        let ratio = median / get_percentile(&samples[0], 50);
        println!("{name:8} median {median:6.1} µs ({ratio:.2}x)  p99 {p99:6.1} µs");
    }
    Ok(())
}

fn compile_baseline() -> Result<PathBuf> {
    let binary = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("libpq-listener");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/listener/libpq.c");
    let script = r#"cc -O2 "$0" -o "$1" $(pkg-config --cflags --libs libpq)"#;
    let status = Command::new("sh").args(["-c", script, source]).arg(&binary).status()?;
    ensure!(status.success(), "cannot compile {source}: {status}");
    Ok(binary)
}

fn measure_round(db: &Db, command: &mut Command) -> Result<Vec<f64>> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("stdout")?).lines();
    lines.next().context("the receiver exited before it was ready")??;
    let mut conn = db.conn()?;
    for _ in 0..NOTIFICATION_COUNT {
        thread::sleep(SEND_INTERVAL);
        conn.batch_execute(&format!("NOTIFY latency, '{}'", read_clock_nanos()?))?;
    }
    let latencies = lines.map(|line| Ok(line?.parse()?)).collect();
    ensure!(child.wait()?.success(), "the receiver failed");
    latencies
}

fn run_receiver(db: &Db, uses_channel: bool) -> Result<()> {
    let listener = db.listen(&["latency"])?;
    let mut latencies = Vec::with_capacity(NOTIFICATION_COUNT);
    println!("ready");
    for _ in 0..NOTIFICATION_COUNT {
        let event = if uses_channel { listener.receiver().recv()? } else { listener.recv()? };
        let received_at = read_clock_nanos()?;
        let ListenerEvent::Notification(notification) = event else {
            bail!("unexpected {event:?}")
        };
        latencies.push(received_at - notification.payload().parse::<u128>()?);
    }
    latencies.iter().for_each(|latency| println!("{latency}"));
    Ok(())
}

fn read_clock_nanos() -> Result<u128> {
    Ok(UNIX_EPOCH.elapsed()?.as_nanos())
}
