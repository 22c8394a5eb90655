//! A result that is fetched in batches, between the other statements of a transaction.

use std::fmt;

use postgres::Column;
use postgres::types::ToSql;

use super::Tx;
use crate::error::{Error, Result};
use crate::session::operations::{DeclaredCursor, declare_cursor};
use crate::value::{FromRow, RowMapper};

/// A server-side cursor, from [`Tx::open_cursor`].
///
/// Unlike [`Rows`](crate::Rows) it does not borrow the transaction, so other statements can run
/// between its batches. It does not see their changes.
///
/// It closes after its last row, on [`close`](Cursor::close), when its transaction ends, or when the
/// savepoint that opened it rolls back. Dropping it sends nothing. No rollback restores its position.
///
/// ```
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let mut tx = db.begin()?;
/// tx.execute("CREATE TEMP TABLE squares (n int8)", &[])?;
/// let mut cursor = tx.open_cursor::<(i64,)>("SELECT generate_series(1, $1)", &[&250])?;
/// while let Some(batch) = cursor.fetch(&mut tx, 100)? {
///     tx.copy_rows("squares", &["n"], batch.iter().map(|(n,)| (n * n,)))?;
/// }
/// assert_eq!(tx.query_scalar::<i64>("SELECT count(*) FROM squares", &[])?, 250);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a cursor reads no rows until `fetch` is called"]
pub struct Cursor<T> {
    declared: DeclaredCursor,
    mapper: RowMapper<T>,
    state: CursorState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CursorState {
    Open,
    Exhausted,
    /// A fetch failed, and the server may have advanced past rows that were not returned.
    Failed,
}

impl Tx<'_> {
    /// Opens a [`Cursor`] for a SELECT, VALUES or TABLE, whose rows are mapped with [`FromRow`].
    #[track_caller]
    pub fn open_cursor<T: FromRow>(
        &mut self,
        sql: &str,
        params: &[&(dyn ToSql + Sync)],
    ) -> Result<Cursor<T>> {
        let mut mapper = None;
        let mut select_formats =
            |columns: &[Column]| Ok(mapper.insert(RowMapper::new(columns)?).formats().to_vec());
        let declared = self
            .lease()
            .run(sql, |session| declare_cursor(session, sql, params, &mut select_formats))?;
        let mapper = mapper.expect("the columns are resolved before the cursor opens");
        Ok(Cursor { declared, mapper, state: CursorState::Open })
    }
}

impl<T: FromRow> Cursor<T> {
    /// Returns up to `max_rows` rows in one round trip, or `None` after the last row.
    ///
    /// `tx` is the transaction that opened the cursor, or a savepoint in it; any other is a
    /// [`Usage`](crate::ErrorKind::Usage) error. Once a batch has failed, every later call fails too.
    #[track_caller]
    pub fn fetch(&mut self, tx: &mut Tx<'_>, max_rows: usize) -> Result<Option<Vec<T>>> {
        if max_rows == 0 {
            return Err(Error::usage("`max_rows` is 0, and must be at least 1"));
        }
        match self.state {
            CursorState::Open => {}
            CursorState::Exhausted => return Ok(None),
            CursorState::Failed => {
                return Err(Error::usage("the cursor cannot continue after a failed fetch"));
            }
        }
        let (lease, declared) = (tx.lease(), &self.declared);
        declared.check_transaction(lease.session())?;
        self.state = CursorState::Failed;
        let result = lease.run(declared.sql(), |session| declared.fetch(session, max_rows))?;
        let rows = result.row_bodies().map(|body| self.mapper.map(result.columns(), body));
        let rows = rows.collect::<Result<Vec<T>>>()?;
        self.state = CursorState::Open;
        if rows.len() < max_rows.min(DeclaredCursor::MAX_FETCH_COUNT) {
            declared.close(lease.session());
            self.state = CursorState::Exhausted;
        }
        Ok((!rows.is_empty()).then_some(rows))
    }

    /// Closes the cursor before its last row, with the transaction's next statement. While it is
    /// open, the transaction cannot alter, truncate or drop the tables that it reads.
    pub fn close(self, tx: &mut Tx<'_>) -> Result<()> {
        if self.state != CursorState::Exhausted {
            let session = tx.lease().session();
            self.declared.check_transaction(session)?;
            self.declared.close(session);
        }
        Ok(())
    }
}

impl<T> fmt::Debug for Cursor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cursor").field("state", &self.state).finish_non_exhaustive()
    }
}
