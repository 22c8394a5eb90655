//! Combines the `host`, `hostaddr` and `port` lists into hosts.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use super::invalid;
use super::parameters::{Parameter, Parameters};
use crate::error::Result;

const DEFAULT_PORT: u16 = 5432;

/// libpq's socket directory is a build option. These are the distributions' values and the default.
const SOCKET_DIRECTORIES: [&str; 3] = ["/var/run/postgresql", "/run/postgresql", "/tmp"];

/// One candidate server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub(crate) address: HostAddress,
    pub(crate) port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HostAddress {
    Tcp {
        /// Used for DNS, TLS and the password file. Equals `hostaddr` if `host` is unset.
        name: String,
        /// If set, the address to connect to without resolving `name`.
        hostaddr: Option<IpAddr>,
    },
    /// The full path of the socket file.
    Unix(PathBuf),
}

impl Host {
    /// Returns the value of `host`: a host name or a socket directory.
    pub(super) fn name(&self) -> Cow<'_, str> {
        match &self.address {
            HostAddress::Tcp { name, .. } => Cow::Borrowed(name),
            HostAddress::Unix(socket) => socket.parent().unwrap_or(socket).to_string_lossy(),
        }
    }

    pub(super) fn is_default_socket(&self) -> bool {
        matches!(self.address, HostAddress::Unix(_)) && SOCKET_DIRECTORIES.contains(&&*self.name())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            HostAddress::Tcp { name, .. } if name.contains(':') => {
                write!(f, "[{name}]:{}", self.port)
            }
            HostAddress::Tcp { name, .. } => write!(f, "{name}:{}", self.port),
            HostAddress::Unix(socket) => socket.display().fmt(f),
        }
    }
}

/// Returns at least one host. An empty item in any list selects the default.
pub(super) fn resolve(parameters: &Parameters) -> Result<Vec<Host>> {
    let names = parse_list(parameters, "host", check_name)?;
    let addresses = parse_list(parameters, "hostaddr", parse_address)?;
    let mut ports = parse_list(parameters, "port", parse_port)?;

    let count = names.len().max(addresses.len()).max(1);
    if let [port] = ports[..] {
        ports = vec![port; count];
    }
    for (key, length) in
        [("host", names.len()), ("hostaddr", addresses.len()), ("port", ports.len())]
    {
        if length != 0 && length != count {
            return Err(invalid(format!(
                "`{key}` has length {length}, but the number of hosts is {count}"
            )));
        }
    }
    let hosts = (0..count).map(|index| {
        let port = get_item(&ports, index).unwrap_or(DEFAULT_PORT);
        let address = build_address(get_item(&names, index), get_item(&addresses, index), port);
        Host { address, port }
    });
    Ok(hosts.collect())
}

fn parse_list<'a, T>(
    parameters: &'a Parameters,
    key: &'static str,
    parse: fn(Parameter<'a>) -> Result<T>,
) -> Result<Vec<Option<T>>> {
    let items = parameters.get(key).into_iter().flat_map(Parameter::items);
    items.map(|item| (!item.text.is_empty()).then(|| parse(item)).transpose()).collect()
}

fn get_item<T: Copy>(list: &[Option<T>], index: usize) -> Option<T> {
    *list.get(index)?
}

fn build_address(name: Option<&str>, hostaddr: Option<IpAddr>, port: u16) -> HostAddress {
    let tcp = |name: String| HostAddress::Tcp { name, hostaddr };
    match (name, hostaddr) {
        (Some(directory), None) if directory.starts_with('/') => {
            HostAddress::Unix(build_socket_path(directory, port))
        }
        (Some(name), _) => tcp(name.to_owned()),
        (None, Some(address)) => tcp(address.to_string()),
        (None, None) => HostAddress::Unix(find_default_socket(SOCKET_DIRECTORIES, port)),
    }
}

/// Returns the first existing socket in `directories`. If the server has not created one yet,
/// returns the socket path in the first existing directory.
pub(super) fn find_default_socket(directories: [&str; 3], port: u16) -> PathBuf {
    let sockets = directories.map(|directory| build_socket_path(directory, port));
    let existing = sockets.iter().find(|socket| socket.exists());
    let fallback = sockets.iter().find(|socket| socket.parent().is_some_and(Path::is_dir));
    existing.or(fallback).unwrap_or(&sockets[0]).clone()
}

fn build_socket_path(directory: &str, port: u16) -> PathBuf {
    Path::new(directory).join(format!(".s.PGSQL.{port}"))
}

/// Rejects a syntactically invalid host name, which may contain a password that must not be logged.
fn check_name(host: Parameter<'_>) -> Result<&str> {
    let name = host.text;
    let is_word = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    let (address, zone) = name.split_once('%').unwrap_or((name, ""));
    let is_ipv6 = address.parse::<Ipv6Addr>().is_ok() && is_word(zone);
    if name.starts_with('/') || is_word(name) || is_ipv6 {
        Ok(name)
    } else if name.starts_with('@') {
        Err(host.build_error("is an abstract socket, which is not supported"))
    } else {
        Err(host.build_expected_error(
            "a host name, an IP address or the absolute path of a socket directory, \
             with no user or port",
        ))
    }
}

fn parse_address(address: Parameter<'_>) -> Result<IpAddr> {
    let parsed = address.text.parse();
    parsed.map_err(|_| address.build_expected_error("a numeric IP address"))
}

fn parse_port(port: Parameter<'_>) -> Result<u16> {
    let parsed = port.text.parse().map(NonZeroU16::get);
    parsed.map_err(|_| port.build_expected_error("a number from 1 to 65535"))
}
