//! Detects that the process has forked.

use crate::error::{Error, ErrorKind};

/// Remembers the process that created it.
#[derive(Default)]
pub(crate) struct ForkGuard(forkguard::Guard);

impl ForkGuard {
    /// Whether the current process is a fork of that process. It costs one atomic load.
    #[inline]
    pub(crate) fn is_in_child(&self) -> bool {
        self.0.clone().detected_fork()
    }

    pub(crate) fn build_error() -> Error {
        let message = "this Db was in use before the process forked, and its connections belong \
            to the parent; open a new Db in the child process";
        Error::new(ErrorKind::Usage, message)
    }
}
