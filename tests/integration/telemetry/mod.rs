//! Error reports, notices, statement events, spans and histograms.

mod events;
mod notices;
#[cfg(feature = "prometheus")]
mod prometheus;
mod reports;
#[cfg(feature = "tracing")]
mod span_recorder;
#[cfg(feature = "tracing")]
mod spans;

use std::sync::{Arc, Mutex};
use std::thread;

use millpond::{Db, Event};
use test_support::{TestDb, wait_until};

fn open_db() -> (TestDb, Db) {
    let server = TestDb::new();
    let db = Db::open(&server.url()).unwrap();
    (server, db)
}

/// Sets the event hook. The returned function takes the values that `select` has returned so far.
fn record_events<T: Send + 'static, F: Fn(&Event<'_>) -> Option<T> + Send + Sync + 'static>(
    db: &Db,
    select: F,
) -> impl Fn() -> Vec<T> + use<T, F> {
    let values = Arc::new(Mutex::new(Vec::new()));
    let hook_values = Arc::clone(&values);
    db.set_event_hook(move |event| {
        let value = select(event);
        hook_values.lock().unwrap().extend(value);
    });
    move || std::mem::take(&mut values.lock().unwrap())
}

/// Runs `call` on `thread_count` threads, which all queue for the pool's only connection.
fn run_queued(db: &Db, thread_count: usize, call: impl Fn() + Sync) {
    db.set_max_open_conns(1);
    let conn = db.conn().unwrap();
    thread::scope(|scope| {
        (0..thread_count).for_each(|_| _ = scope.spawn(&call));
        wait_until("all threads are queued", || db.metrics().waiting == thread_count);
        drop(conn);
    });
}
