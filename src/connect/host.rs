//! Connecting to one host within `connect_timeout`: its addresses and its credentials.

use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use socket2::SockAddr;

use super::Connector;
use super::error::{build_timeout_error, classify_io_error, is_transient, merge_errors};
use super::startup::{Target, connect_to_address};
use super::validate::{Candidate, validate_connection};
use crate::config::{Config, Host, HostAddress, Login};
use crate::context;
use crate::error::{Error, ErrorKind, Result};
use crate::session::{Session, Shared};

/// Returns the first connection that matches `target_session_attrs`, or else the last that does not.
pub(super) fn connect_to_host(connector: &Connector, host: &Host) -> Result<Candidate> {
    let shared = &connector.shared;
    let deadline = shared.config.connect_timeout.and_then(context::after);
    let addresses = resolve_addresses(&shared.config, host, deadline)?;
    let (mut mismatch, mut failure) = (None, None);
    for (index, address) in addresses.iter().enumerate() {
        // Each address gets an equal share of the time, so that a silent one leaves some for the rest.
        let share =
            context::remaining(deadline).map(|time| time / (addresses.len() - index) as u32);
        let connect = || start_session(shared, host, address, share.and_then(context::after));
        match validate_connection(connector, address, connect, deadline) {
            Ok(candidate) if !candidate.is_match => mismatch = Some(candidate),
            Err(error) if is_transient(&error) && error.code().is_none() => {
                failure = Some(merge_errors(error, "before that,", failure));
            }
            result => return result,
        }
    }
    mismatch.ok_or_else(|| {
        failure.unwrap_or_else(|| Error::new(ErrorKind::Connect, "the name has no address"))
    })
}

fn resolve_addresses(
    config: &Config,
    host: &Host,
    deadline: Option<Instant>,
) -> Result<Vec<SockAddr>> {
    let name_and_port = match &host.address {
        HostAddress::Unix(path) => {
            let address =
                SockAddr::unix(path).map_err(|error| Error::caused_by(ErrorKind::Config, error))?;
            return Ok(vec![address]);
        }
        HostAddress::Tcp { name, hostaddr } => match hostaddr.or_else(|| name.parse().ok()) {
            Some(ip) => return Ok(vec![SocketAddr::new(ip, host.port).into()]),
            None => (name.clone(), host.port),
        },
    };
    let stage = "resolving the host name";
    let found = run_with_deadline(stage, deadline, move || name_and_port.to_socket_addrs())?;
    let mut addresses: Vec<SockAddr> =
        found.map_err(|error| classify_io_error(stage, error))?.map(SockAddr::from).collect();
    if config.load_balance_hosts {
        fastrand::shuffle(&mut addresses);
    }
    Ok(addresses)
}

fn start_session(
    shared: &Arc<Shared>,
    host: &Host,
    address: &SockAddr,
    deadline: Option<Instant>,
) -> Result<Session> {
    let config = &shared.config;
    let host_name = match &host.address {
        HostAddress::Tcp { name, .. } => Some(name.as_str()),
        HostAddress::Unix(_) => None,
    };
    let connect = |Login { user, password, .. }: &Login| {
        let target =
            Target { address: address.clone(), host_name, user, password: password.as_deref() };
        connect_to_address(shared, &target, deadline)
    };
    let login = find_credentials(config, host, deadline)?;
    let driver = connect(&login).or_else(|error| {
        if config.before_connect.is_none() || is_transient(&error) || error.code().is_none() {
            return Err(error);
        }
        // A token may have expired between the hook and the server.
        let new_login = find_credentials(config, host, deadline)?;
        let is_same = (&new_login.user, &new_login.password) == (&login.user, &login.password);
        if is_same { Err(error) } else { connect(&new_login) }
    })?;
    let host_index = config.hosts.element_offset(host).expect("the host is one of the config's");
    Ok(Session::new(driver, Arc::clone(shared), host_index))
}

fn find_credentials(config: &Config, host: &Host, deadline: Option<Instant>) -> Result<Login> {
    let mut login = Login::new(host, &config.user);
    if let Some(hook) = config.before_connect.clone() {
        let result = run_with_deadline("before_connect", deadline, move || {
            hook(&mut login).map(|()| login)
        })?;
        login = result.map_err(|error| {
            Error::caused_by(ErrorKind::Connect, error).context("before_connect")
        })?;
    }
    if login.user.is_empty() {
        let message =
            "`user` is not set, and the operating system's user has no name to use instead";
        return Err(Error::new(ErrorKind::Config, message));
    }
    login.password = login.password.or_else(|| config.password_for(host, &login.user));
    Ok(login)
}

/// Runs `task`, which has no timeout of its own, on a thread that is detached at `deadline`.
fn run_with_deadline<T: Send + 'static>(
    stage: &str,
    deadline: Option<Instant>,
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let run = move || _ = sender.send(catch_unwind(AssertUnwindSafe(task)));
    let spawned = thread::Builder::new().name("millpond-connect".into()).spawn(run);
    spawned.map_err(|error| Error::caused_by(ErrorKind::Connect, error).context(stage))?;
    match receiver.recv_timeout(context::remaining(deadline).unwrap_or(Duration::MAX)) {
        Ok(result) => result.map_err(|panic| Error::panicked(ErrorKind::Connect, stage, &*panic)),
        Err(_) => Err(build_timeout_error(stage)),
    }
}
