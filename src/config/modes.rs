//! Settings with enumerated values.

use std::fmt;

/// The kind of connection pooler between this process and the server.
///
/// In a connection string it is `pool_mode=detect`, `direct`, `session`, `transaction` or
/// `statement`. The last is treated as `transaction`, and so is `pgbouncer=true`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolMode {
    /// Detects a pooler by its synthetic backend process ID and assumes transaction mode, which is
    /// safe with any pooler.
    #[default]
    Detect,
    /// There is no pooler, regardless of the backend process ID.
    Direct,
    /// A pooler that assigns one backend to each client for the lifetime of the connection.
    Session,
    /// A pooler that may change the backend after each transaction or statement.
    Transaction,
}

impl PoolMode {
    pub(super) const VARIANTS: &[(&str, Self)] = &[
        ("detect", Self::Detect),
        ("direct", Self::Direct),
        ("session", Self::Session),
        ("transaction", Self::Transaction),
        ("statement", Self::Transaction),
    ];
}

/// When a session is reset at the end of its lease. The reset is pipelined with the lease's last
/// statement or COMMIT where possible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reset {
    /// Whenever the session can have changed: after every lease, unless it ran only reads that the
    /// server's catalog shows to have no side effects.
    #[default]
    WhenChanged,
    /// After those reads too.
    Always,
    /// Never, for proxies such as RDS Proxy that pin a session when they see a reset. A connection
    /// is closed after SQL that visibly changes its session. State that a function, view or trigger
    /// creates **reaches the next caller**.
    Never,
}

/// Whether to use TLS and how to verify the server certificate, ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub(super) const VARIANTS: &[(&str, Self)] = &[
        ("disable", Self::Disable),
        ("allow", Self::Allow),
        ("prefer", Self::Prefer),
        ("require", Self::Require),
        ("verify-ca", Self::VerifyCa),
        ("verify-full", Self::VerifyFull),
    ];
}

impl fmt::Display for SslMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_variant(f, Self::VARIANTS, self)
    }
}

/// The properties that a host's session must have to be accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TargetSessionAttrs {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl TargetSessionAttrs {
    pub(super) const VARIANTS: &[(&str, Self)] = &[
        ("any", Self::Any),
        ("read-write", Self::ReadWrite),
        ("read-only", Self::ReadOnly),
        ("primary", Self::Primary),
        ("standby", Self::Standby),
        ("prefer-standby", Self::PreferStandby),
    ];
}

impl fmt::Display for TargetSessionAttrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_variant(f, Self::VARIANTS, self)
    }
}

/// Writes the connection string form of `variant`.
pub(super) fn write_variant<T: PartialEq>(
    f: &mut fmt::Formatter<'_>,
    variants: &[(&str, T)],
    variant: &T,
) -> fmt::Result {
    let found = variants.iter().find(|(_, candidate)| candidate == variant);
    f.write_str(found.map_or("?", |(word, _)| word))
}
