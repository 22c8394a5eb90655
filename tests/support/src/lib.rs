//! The test harness: temporary servers, a fault-injecting proxy, and ways to observe both.

mod certificates;
mod cluster;
mod fault_proxy;
pub mod logs;
pub mod messages;
mod mock_pooler;
mod pgbouncer;
pub mod process;
mod test_db;
mod timing;

pub use certificates::{Certificates, Identity};
pub use cluster::{Cluster, loopback_url};
pub use fault_proxy::FaultProxy;
pub use mock_pooler::MockPooler;
pub use pgbouncer::{PgBouncer, PoolMode};
pub use process::run_in_subprocess;
pub use test_db::{Role, TestDb};
pub use timing::{measure_duration, wait_until};
