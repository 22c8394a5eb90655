//! A snapshot of the environment variables and the home directory, which tests can substitute.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use super::invalid;
use super::keys::KEYS;
use super::parameters::{Origin, Parameters};
use crate::error::Result;

/// The environment variables that libpq maps to server settings.
const SETTING_VARIABLES: [(&str, &str); 3] =
    [("PGDATESTYLE", "DateStyle"), ("PGTZ", "TimeZone"), ("PGGEQO", "geqo")];

pub(super) struct Environment {
    pub(super) variables: HashMap<OsString, OsString>,
    pub(super) home: Option<PathBuf>,
}

impl Environment {
    pub(super) fn from_process() -> Environment {
        Environment { variables: env::vars_os().collect(), home: env::home_dir() }
    }

    /// Treats an empty variable as unset, because container tools forward unset variables as empty.
    pub(super) fn get_variable(&self, name: &str) -> Result<Option<&str>> {
        let value = self.variables.get(&OsString::from(name));
        value
            .filter(|value| !value.is_empty())
            .map(|value| {
                value.to_str().ok_or_else(|| invalid(format!("{name} is not valid UTF-8")))
            })
            .transpose()
    }

    pub(super) fn join_home(&self, path: &str) -> Option<PathBuf> {
        self.home.as_ref().map(|home| home.join(path))
    }

    /// Sets each unset parameter from its environment variable.
    pub(super) fn apply_defaults(&self, parameters: &mut Parameters) -> Result<()> {
        for &(key, name) in KEYS {
            let Some(name) = name else { continue };
            if let Some(text) = self.get_variable(name)? {
                parameters.set_default(key, text, Origin::Variable(name))?;
            }
        }
        Ok(())
    }

    pub(super) fn collect_settings(&self) -> Result<Vec<(String, String)>> {
        let mut settings = Vec::new();
        for (name, setting) in SETTING_VARIABLES {
            let value = self.get_variable(name)?;
            if let Some(value) = value.filter(|value| !value.eq_ignore_ascii_case("default")) {
                settings.push((setting.to_owned(), value.to_owned()));
            }
        }
        Ok(settings)
    }
}
