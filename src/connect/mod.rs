//! Creating sessions: the pool's connection manager, and the order in which it tries hosts.
//!
//! `host` resolves one host and its credentials, `startup` connects to one address, `validate`
//! probes the new connection, and `error` classifies every failure.

mod error;
mod host;
mod notices;
mod startup;
#[cfg(test)]
mod tests;
mod validate;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use r2d2::ManageConnection;

pub(crate) use error::is_server_full;
use error::{build_transient_error, is_transient, merge_errors};
use validate::Candidate;

use crate::config::{Config, TargetSessionAttrs};
use crate::connection::ForkGuard;
use crate::context;
use crate::error::{Error, Result};
use crate::session::{Session, Shared, operations};

/// How long a host that could not be reached is tried last.
const FAILED_HOST_PENALTY: Duration = Duration::from_secs(30);

/// Short, so that a waiting caller has time left for another connection.
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Connector {
    pub(crate) shared: Arc<Shared>,
    /// For each host, when it was last found unreachable.
    failed_at: Mutex<Vec<Option<Instant>>>,
    /// Whether the pooler, if there is one, allows transaction blocks.
    allows_transaction_blocks: OnceLock<bool>,
    /// Set on first use, so that a pool can be opened before a fork.
    fork_guard: OnceLock<ForkGuard>,
}

impl Connector {
    pub(crate) fn new(config: Config) -> Connector {
        Connector {
            failed_at: Mutex::new(vec![None; config.hosts.len()]),
            shared: Arc::new(Shared::new(config)),
            allows_transaction_blocks: OnceLock::new(),
            fork_guard: OnceLock::new(),
        }
    }

    /// Fails in a fork of the process that has used the pool.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        let is_in_child = self.fork_guard.get_or_init(ForkGuard::default).is_in_child();
        if is_in_child { Err(ForkGuard::build_error()) } else { Ok(()) }
    }

    /// Returns the indexes of the hosts in the order in which to try them.
    fn order_hosts(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.shared.config.hosts.len()).collect();
        if self.shared.config.load_balance_hosts {
            fastrand::shuffle(&mut order);
        }
        let (failed_at, now) = (self.failed_at.lock().clone(), Instant::now());
        order.sort_by_key(|&index| failed_at[index].filter(|&at| now - at < FAILED_HOST_PENALTY));
        order
    }

    /// As in libpq, a server that rejects the client ends the search; an unreachable one does not.
    fn connect_to_any_host(&self) -> Result<Candidate> {
        let config = &self.shared.config;
        let (mut fallback, mut failure) = (None, None);
        for index in self.order_hosts() {
            let host = &config.hosts[index];
            let result = host::connect_to_host(self, host);
            let is_unreachable = |error: &Error| is_transient(error) && !is_server_full(error);
            self.failed_at.lock()[index] =
                result.as_ref().is_err_and(is_unreachable).then(Instant::now);
            let error = match result {
                Ok(candidate) if candidate.is_match => return Ok(candidate),
                Ok(candidate)
                    if config.target_session_attrs == TargetSessionAttrs::PreferStandby =>
                {
                    fallback.get_or_insert(candidate);
                    continue;
                }
                Ok(_) => build_transient_error(format!(
                    "the server does not match target_session_attrs={}",
                    config.target_session_attrs
                )),
                Err(error) => error,
            };
            let can_continue = is_unreachable(&error);
            let error = error.context(format_args!("cannot connect to {host}"));
            failure = Some(merge_errors(error, "before that,", failure));
            if !can_continue {
                break;
            }
        }
        fallback.ok_or_else(|| failure.expect("there is at least one host"))
    }
}

impl ManageConnection for Connector {
    /// A lease takes the session out, and puts it back only if it can be reused.
    type Connection = Option<Box<Session>>;
    type Error = Error;

    fn connect(&self) -> Result<Self::Connection> {
        self.check_process()?;
        Ok(Some(Box::new(self.connect_to_any_host()?.initialize()?)))
    }

    fn is_valid(&self, slot: &mut Self::Connection) -> Result<()> {
        let session = slot.as_mut().expect("the pool keeps no empty slot");
        session.connection().start_internal(context::after(HEALTH_CHECK_TIMEOUT));
        operations::ping(session)
    }

    fn has_broken(&self, slot: &mut Self::Connection) -> bool {
        slot.is_none()
    }
}
