//! The service file: named sections of parameters, selected with `service=name`.

use std::path::{Path, PathBuf};

use super::environment::Environment;
use super::file::{self, FileKind};
use super::invalid;
use super::parameters::{Origin, Parameters, resolve_key};
use crate::error::Result;

/// libpq's configuration directory is a build option. These are the values of Debian, Red Hat and
/// the default build.
const SYSTEM_DIRECTORIES: [&str; 3] =
    ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/usr/local/pgsql/etc"];

/// Sets each unset parameter from the selected service, if any.
pub(super) fn apply_defaults(parameters: &mut Parameters, environment: &Environment) -> Result<()> {
    if let Some(name) = environment.get_variable("PGSERVICE")? {
        parameters.set_default("service", name, Origin::Variable("PGSERVICE"))?;
    }
    let Some(name) = parameters.get_string("service") else {
        return Ok(());
    };
    let paths = find_service_files(environment)?;
    for path in &paths {
        if apply_service_file(path, &name, parameters)? {
            return Ok(());
        }
    }
    let searched: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
    Err(invalid(if searched.is_empty() {
        format!("service `{name}` requires a service file: ~/.pg_service.conf, or PGSERVICEFILE")
    } else {
        format!("service `{name}` is not defined in {}", searched.join(" or "))
    }))
}

/// Returns the user's service file, then the system's. A missing file is omitted unless
/// PGSERVICEFILE names it.
fn find_service_files(environment: &Environment) -> Result<Vec<PathBuf>> {
    let user_file = match environment.get_variable("PGSERVICEFILE")? {
        Some(path) => Some(PathBuf::from(path)),
        None => environment.join_home(".pg_service.conf").filter(|path| path.exists()),
    };
    let directories = match environment.get_variable("PGSYSCONFDIR")? {
        Some(directory) => vec![directory],
        None => SYSTEM_DIRECTORIES.to_vec(),
    };
    let system_file = directories
        .iter()
        .map(|directory| Path::new(directory).join("pg_service.conf"))
        .find(|path| path.exists());
    Ok(user_file.into_iter().chain(system_file).collect())
}

/// Returns whether `path` defines the service `name`. As in libpq, other sections are not
/// validated.
fn apply_service_file(path: &Path, name: &str, parameters: &mut Parameters) -> Result<bool> {
    let text = file::read(path, FileKind::Service)?;
    let header = format!("[{name}]");
    let mut lines = file::split_lines(&text);
    let found = lines.any(|(_, line)| line.starts_with(header.as_bytes()));
    for (number, line) in lines.take_while(|(_, line)| !line.starts_with(b"[")) {
        read_line(line, parameters).map_err(|error| {
            let file = FileKind::Service.describe(path);
            error.context(format_args!("{file}, line {number}"))
        })?;
    }
    Ok(found)
}

fn read_line(line: &[u8], parameters: &mut Parameters) -> Result<()> {
    let line = std::str::from_utf8(line).map_err(|_| invalid("invalid UTF-8"))?;
    if line.starts_with("ldap:") {
        return Err(invalid("LDAP lookups are not supported"));
    }
    let (word, value) = line
        .split_once('=')
        .ok_or_else(|| invalid("expected `key=value`, or a comment that starts with `#`"))?;
    match resolve_key(word.trim_ascii(), None)? {
        "service" => Err(invalid("`service` is not allowed inside a service section")),
        key => parameters.set_default(key, value.trim_ascii(), Origin::ServiceFile),
    }
}
