//! Thread, descriptor and memory usage. Each test runs in a separate process.

use std::env;
use std::fs::File;

use millpond::{Db, ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::lifecycle::run_in_async_runtime;
use super::{ExecutionPath, SHORT_TIMEOUT, SLEEP_QUERY};
use crate::assertions::{assert_completes_within, assert_contains, assert_error_kind};
use test_support::process::{descriptor_count, resident_bytes, thread_count};
use test_support::{TestDb, run_in_subprocess, wait_until};

const URL_VARIABLE: &str = "MILLPOND_TEST_URL";

/// Runs `body` in a child process, with the URL of a database on the shared server.
fn run_with_database_in_subprocess(body: impl FnOnce(&str)) {
    let mut server = None;
    run_in_subprocess(
        |child| {
            child.env(URL_VARIABLE, server.insert(TestDb::new()).url());
            // A fixed threshold makes glibc return large freed blocks to the kernel.
            child.env("MALLOC_MMAP_THRESHOLD_", "131072");
        },
        || body(&env::var(URL_VARIABLE).unwrap()),
    );
}

#[test]
fn dropped_pools_leak_no_thread_descriptor_or_backend() {
    run_with_database_in_subprocess(|url| {
        let before = (thread_count(), descriptor_count());
        for (round, path) in ExecutionPath::ALL.into_iter().cycle().take(30).enumerate() {
            let db = Db::open(url).unwrap();
            db.set_min_idle_conns(round % 3);
            path.execute(&db, "SELECT 1", &[]).unwrap();
            if round < ExecutionPath::ALL.len() {
                path.execute(&db.with_timeout(SHORT_TIMEOUT), SLEEP_QUERY, &[]).unwrap_err();
            }
            if round % 2 == 0 { drop(db) } else { run_in_async_runtime(|| drop(db)) }
        }
        wait_until("threads and descriptors are released", || {
            (thread_count(), descriptor_count()) == before
        });

        let others = "SELECT count(*) - 1 FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'";
        let db = Db::open(url).unwrap();
        wait_until("the backends exit", || db.query_scalar::<i64>(others, &[]).unwrap() == 0);
    });
}

#[test]
fn descriptor_exhaustion_returns_error_and_releases_slot() {
    run_with_database_in_subprocess(|url| {
        let (connected_db, db) = (Db::open(url).unwrap(), Db::open(url).unwrap());
        connected_db.ping().unwrap();
        let limit = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let mut files: Vec<File> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

        // The cancel request has no descriptor available, so the connection is closed.
        let result = assert_completes_within(SHORT_TIMEOUT, || {
            connected_db.with_timeout(SHORT_TIMEOUT).execute("SELECT pg_sleep(9)", &[])
        });
        assert_error_kind(result, ErrorKind::Timeout);
        files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));

        // Each iteration frees one descriptor, so that every step of connecting fails once.
        let mut failure_count = 0;
        while let Err(error) = db.ping() {
            assert_eq!((error.kind(), db.stats().open_connections), (ErrorKind::Connect, 0));
            assert_contains(&error, &["Too many open files"]);
            assert!(!error.to_string().contains("panicked"), "{error}");
            files.pop().expect("connecting still fails with all files closed");
            failure_count += 1;
        }
        assert!(failure_count > 1);
    });
}

#[test]
fn idle_connection_uses_at_most_four_descriptors_and_no_thread() {
    run_with_database_in_subprocess(|url| {
        let (threads, descriptors) = (thread_count(), descriptor_count());
        let db = Db::open(url).unwrap();
        let mut conns: Vec<_> = (0..10).map(|_| db.conn().unwrap()).collect();
        assert!(descriptor_count() - descriptors <= 40, "{}", descriptor_count() - descriptors);
        conns.iter_mut().for_each(|conn| conn.client().batch_execute("SELECT 1").unwrap());
        drop(conns);
        assert!(descriptor_count() - descriptors <= 40, "{}", descriptor_count() - descriptors);
        wait_until("only the pool's timer thread remains", || thread_count() <= threads + 1);
    });
}

#[test]
fn buffers_shrink_after_50_mb_value() {
    run_with_database_in_subprocess(|url| {
        const SIZE: usize = 50 << 20;
        let (db, value) = (Db::open(url).unwrap(), vec![7_u8; SIZE]);
        let (send, fetch) = ("SELECT length($1::bytea)", "SELECT repeat('xxxxxxxx', $1 / 8)");
        let size = SIZE as i32;
        let calls: [&dyn Fn(); 4] = [
            &|| assert_eq!(db.query_scalar::<i32>(send, &[&value]).unwrap(), size),
            &|| assert_eq!(db.query_scalar::<String>(fetch, &[&size]).unwrap().len(), SIZE),
            &|| assert_eq!(ExecutionPath::Raw.execute(&db, send, &[&value]).unwrap(), 1),
            &|| assert_eq!(ExecutionPath::RawInTx.execute(&db, fetch, &[&size]).unwrap(), 1),
        ];
        db.ping().unwrap();
        let before = resident_bytes();
        for call in calls {
            call();
            db.ping().unwrap();
            let retained_bytes = resident_bytes().saturating_sub(before);
            assert!(retained_bytes < SIZE / 4, "{retained_bytes} bytes are retained");
        }
    });
}
