//! SQL that the server has checked.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use postgres::Column;
use postgres::types::Type;

use crate::catalog::Description;

/// A statement that the server has accepted, from [`Db::prepare`](crate::Db::prepare).
///
/// `&stmt` can be passed wherever SQL text can, on any connection and from any thread. Every
/// statement is cached anyway, so a `Stmt` is no faster than its text. Use it to find invalid SQL
/// at startup, or to inspect a statement's types.
///
/// ```
/// use millpond::postgres::types::Type;
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let double = db.prepare("SELECT $1::int * 2 AS product")?;
/// assert_eq!((double.params(), double.columns()[0].name()), (&[Type::INT4][..], "product"));
/// assert_eq!(db.query_scalar::<i32>(&double, &[&21])?, 42);
/// assert!(db.prepare("SELEKT 1").is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Stmt(pub(super) Arc<Description>);

impl Stmt {
    /// The result columns when the statement was prepared.
    pub fn columns(&self) -> &[Column] {
        self.0.columns()
    }

    /// The types of `$1`, `$2` and so on when the statement was prepared.
    pub fn params(&self) -> &[Type] {
        &self.0.parameters
    }
}

impl Deref for Stmt {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0.sql
    }
}

/// Two statements are equal if their text is.
impl PartialEq for Stmt {
    fn eq(&self, other: &Stmt) -> bool {
        **self == **other
    }
}

impl Eq for Stmt {}

impl Hash for Stmt {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl std::panic::UnwindSafe for Stmt {}
impl std::panic::RefUnwindSafe for Stmt {}

impl fmt::Debug for Stmt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stmt").field(&&**self).finish()
    }
}
