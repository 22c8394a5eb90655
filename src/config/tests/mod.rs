//! Configuration tests other than TLS, and their shared test environment.

mod corpus;
mod passfile;
mod secrets;
mod sources;
mod values;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::environment::Environment;
use super::{Config, resolve};
use crate::error::{ErrorKind, Result};

/// A temporary home directory and an isolated set of environment variables.
pub(super) struct TestEnvironment {
    home: TempDir,
    environment: Environment,
}

impl TestEnvironment {
    pub(super) fn new() -> TestEnvironment {
        let home = TempDir::new().unwrap();
        let system = ("PGSYSCONFDIR".into(), home.path().join("etc").into());
        let environment =
            Environment { variables: [system].into(), home: Some(home.path().to_owned()) };
        TestEnvironment { home, environment }
    }

    pub(super) fn with_variable(mut self, name: &str, value: &str) -> TestEnvironment {
        let value = self.expand(value);
        self.environment.variables.insert(name.into(), value.into());
        self
    }

    /// Writes a file with mode 0600 under the home directory.
    pub(super) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        self.chmod(name, 0o600);
        path
    }

    pub(super) fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.home.path().join(name), Permissions::from_mode(mode)).unwrap();
    }

    fn resolve(&self, text: &str) -> Result<Config> {
        resolve::resolve(&self.expand(text), &self.environment)
    }

    #[track_caller]
    pub(super) fn config(&self, text: &str) -> Config {
        self.resolve(text).unwrap()
    }

    #[track_caller]
    pub(super) fn assert_rejects(&self, text: &str, cause: &str) {
        assert_config_error(self.resolve(text), cause);
    }

    /// Replaces `~/` with the home directory.
    fn expand(&self, text: &str) -> String {
        text.replace("~/", &format!("{}/", self.home.path().display()))
    }
}

#[track_caller]
pub(super) fn assert_config_error<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.expect_err(cause);
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(cause), "{cause:?}: {error}");
}

/// Returns `text` in the encodings and line endings that other platforms produce.
pub(super) fn encode_variants(text: &str) -> Vec<Vec<u8>> {
    let with_bom = format!("\u{feff}{text}");
    vec![
        text.replace('\n', "\r\n").into(),
        text.replace('\n', " \t\n").into(),
        text.trim_end().into(),
        with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        with_bom.into(),
    ]
}

/// Returns the password for the first host.
fn get_password(config: &Config) -> Option<String> {
    let bytes = config.password_for(&config.hosts[0], &config.user)?;
    Some(String::from_utf8(bytes).unwrap())
}
