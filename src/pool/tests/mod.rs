//! Tests of the threaded pool that need crate-internal APIs, such as `CallContext`.

mod acquire;
mod replay;
pub(super) mod trace;

use std::convert::Infallible;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use r2d2::ManageConnection;

use super::AcquireOptions;
use crate::context::CallContext;

/// A manager that always connects successfully, and counts connects and closes.
#[derive(Default)]
struct CountingManager {
    connects: AtomicU64,
    closes: Arc<AtomicU64>,
}

struct Connection {
    /// Starts at 1.
    serial: u64,
    broken: bool,
    closes: Arc<AtomicU64>,
}

impl ManageConnection for CountingManager {
    type Connection = Connection;
    type Error = Infallible;

    fn connect(&self) -> Result<Connection, Infallible> {
        let serial = self.connects.fetch_add(1, SeqCst) + 1;
        Ok(Connection { serial, broken: false, closes: Arc::clone(&self.closes) })
    }

    fn is_valid(&self, _: &mut Connection) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, connection: &mut Connection) -> bool {
        connection.broken
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.closes.fetch_add(1, SeqCst);
    }
}

#[track_caller]
fn build_options(context: &CallContext, wait_timeout: Option<Duration>) -> AcquireOptions<'_> {
    AcquireOptions { location: Location::caller(), context, wait_timeout }
}
