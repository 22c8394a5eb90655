//! The query methods that `Db`, `Conn` and `Tx` share, written once.

mod calls;
mod forward;
mod source;

use std::convert::Infallible;
use std::error::Error as StdError;
use std::io::{Read, Write};
use std::ops::ControlFlow;

use postgres::Row;
use postgres::types::{FromSqlOwned, ToSql};

use super::lease::LeaseRef;
use super::span::Subject;
use super::{Conn, Db, LeaderLock, MappedRows, Rows, Stmt, Tx};
use crate::error::{Error, ErrorKind, Result};
use crate::session::operations::{self, OnStop, ReplayBuffer, RowLimit, Table};
use crate::session::{LeaseKind, TxOptions};
use crate::value::{FromRow, Params};
use calls::{acquire_for, fetch_binary, fetch_mapped, run, run_as, visit_rows};
use forward::query_methods;
use source::LeaseSource;
pub use source::{AnyExecutor, Executor};

/// The result of one statement of a pipeline.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The number of rows that it changed or returned.
    pub count: u64,
    /// The rows that it returned.
    pub rows: Vec<Row>,
}

query_methods! {
    calls {
        /// Checks that the server responds, with one round trip.
        fn ping(&mut self) -> Result<()> {
            run_as(self, Subject::Operation("PING"), operations::ping)
        }

        /// Has the server check and describe a statement, without running it.
        fn prepare(&mut self, sql: &str) -> Result<Stmt> {
            run_as(self, Subject::Prepare(sql), |session| operations::prepare(session, sql)).map(Stmt)
        }

        /// Runs one statement, and returns how many rows it changed.
        ///
        /// Like every query, it is described on first use and then takes one round trip. On a `Db`,
        /// SQL that would be undone when the connection is released is an error: a lone `SET`, `LISTEN`
        /// or session advisory lock, or a `BEGIN` that is left open.
        fn execute(&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<u64> {
            Ok(fetch_binary(self, sql, params, RowLimit::CountOnly)?.count)
        }

        /// Runs one statement, and returns its rows.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let rows = db.query("SELECT n FROM generate_series(1, $1::int) n", &[&3])?;
        /// assert_eq!(rows.iter().map(|row| row.get("n")).collect::<Vec<i32>>(), [1, 2, 3]);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn query(&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
            fetch_binary(self, sql, params, RowLimit::Unlimited)?.take_rows()
        }

        /// Returns the only row, or else a `NoRows` or `TooManyRows` error.
        fn query_one(&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Row> {
            Ok(fetch_binary(self, sql, params, RowLimit::ExactlyOne)?.take_rows()?.remove(0))
        }

        /// Returns the only row if there is one; more is a `TooManyRows` error.
        fn query_opt(&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Option<Row>> {
            Ok(fetch_binary(self, sql, params, RowLimit::AtMostOne)?.take_rows()?.pop())
        }

        /// Returns the only column of the only row.
        fn query_scalar[T: FromSqlOwned](&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<T> {
            Ok(self.query_one_as::<(T,)>(sql, params)?.0)
        }

        /// Returns all rows, mapped with [`FromRow`]: structs by column name, tuples by position.
        ///
        /// A missing column, or one whose type can never match, fails before the statement runs.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let pairs = db.query_as::<(i64, String)>("VALUES (1, 'mill'), (2, 'pond') LIMIT $1", &[&10])?;
        /// assert_eq!(pairs, [(1, "mill".to_owned()), (2, "pond".to_owned())]);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn query_as[T: FromRow](&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Vec<T>> {
            fetch_mapped(self, sql, params, RowLimit::Unlimited)
        }

        /// Like `query_one`, but maps the row with [`FromRow`].
        fn query_one_as[T: FromRow](&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<T> {
            Ok(fetch_mapped(self, sql, params, RowLimit::ExactlyOne)?.remove(0))
        }

        /// Like `query_opt`, but maps the row with [`FromRow`].
        fn query_opt_as[T: FromRow](&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Option<T>> {
            Ok(fetch_mapped(self, sql, params, RowLimit::AtMostOne)?.pop())
        }

        /// Applies `map` to each row. An error from it becomes a `Conversion` error.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let words: Vec<String> = db.query_map("VALUES ('mill'), ('pond')", &[], |row| row.try_get(0))?;
        /// assert_eq!(words, ["mill", "pond"]);
        ///
        /// // A closure that uses `?` must name its error type.
        /// let pairs: Vec<(i32, String)> = db.query_map("VALUES (1, 'mill')", &[], |row| {
        ///     Ok::<_, millpond::Error>((row.try_get(0)?, row.try_get(1)?))
        /// })?;
        /// assert_eq!(pairs, [(1, "mill".to_owned())]);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn query_map[T, E: Into<Box<dyn StdError + Send + Sync>>](
            &mut self,
            sql: &str,
            params: &[&(dyn ToSql + Sync)],
            map: impl FnMut(&Row) -> Result<T, E>,
        ) -> Result<Vec<T>> {
            // A `Db` has released the connection by now, so `map` may use the pool.
            let mut result = fetch_binary(self, sql, params, RowLimit::Unlimited)?;
            let mapped: Result<Vec<T>, E> = result.take_rows()?.iter().map(map).collect();
            mapped.map_err(|cause| result.reject(Error::caused_by(ErrorKind::Conversion, cause)))
        }

        /// Passes each row to `visit` as it arrives, in constant memory.
        ///
        /// An error from `visit` cancels the statement and undoes its writes. A statement that can
        /// write therefore commits only after its last row, in one more round trip; only a `CALL`
        /// outside a transaction commits by itself. The deadline includes the time spent in `visit`.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let mut sum = 0;
        /// db.for_each_row("SELECT generate_series(1, 100)", &[], |row| {
        ///     sum += row.try_get::<_, i32>(0)?;
        ///     Ok::<_, millpond::Error>(())
        /// })?;
        /// assert_eq!(sum, 5050);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn for_each_row[E: From<Error>](
            &mut self,
            sql: &str,
            params: &[&(dyn ToSql + Sync)],
            visit: impl FnMut(Row) -> Result<(), E>,
        ) -> Result<(), E> {
            let mut visit = visit;
            let visit = |row| visit(row).map_or_else(ControlFlow::Break, ControlFlow::Continue);
            // A rollback that fails closes the connection, so the caller's own error is the result.
            visit_rows(self, sql, params, OnStop::RollBack, visit)?.map_or(Ok(()), |(error, _)| Err(error))
        }

        /// Passes each row to `visit` until it breaks, and returns the break value.
        ///
        /// Breaking never changes what the statement does. A read that has no side effects is
        /// cancelled, and an enclosing transaction continues. Any other statement runs to its end.
        fn for_each_row_while[B](
            &mut self,
            sql: &str,
            params: &[&(dyn ToSql + Sync)],
            visit: impl FnMut(Row) -> ControlFlow<B>,
        ) -> Result<Option<B>> {
            let stopped = visit_rows(self, sql, params, OnStop::Keep, visit)?;
            stopped.map(|(value, result)| result.map(|()| value)).transpose()
        }

        /// Runs a script of any number of statements, which take no parameters.
        ///
        /// Unless the script has its own `BEGIN` and `COMMIT`, it is atomic.
        fn batch_execute(&mut self, script: &str) -> Result<()> {
            run(self, script, |session| operations::run_script(session, script))
        }

        /// Runs one statement for each row of [`Params`], atomically, and returns the total count.
        ///
        /// It takes one round trip for each 256 kB, in constant memory. If a row fails,
        /// [`Error::index`] identifies it. Inside a transaction it is a savepoint.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// # let mut db = db.conn()?;
        /// # db.batch_execute("CREATE TEMP TABLE fruit (id int PRIMARY KEY, name text)")?;
        /// let insert = "INSERT INTO fruit VALUES ($1, $2)";
        /// assert_eq!(db.execute_many(insert, [(1, "apple"), (2, "pear")])?, 2);
        ///
        /// let error = db.execute_many(insert, [(3, "plum"), (1, "fig")]).unwrap_err();
        /// assert_eq!(error.index(), Some(1));
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn execute_many(&mut self, sql: &str, rows: impl IntoIterator<Item = impl Params>) -> Result<u64> {
            self.try_execute_many(sql, rows.into_iter().map(Ok::<_, Infallible>))
        }

        /// Like `execute_many`, for rows that can fail; the first failure undoes everything.
        fn try_execute_many(
            &mut self,
            sql: &str,
            rows: impl IntoIterator<Item = Result<impl Params, impl Into<Box<dyn StdError + Send + Sync>>>>,
        ) -> Result<u64> {
            let mut rows = ReplayBuffer::new(rows.into_iter());
            run(self, sql, |session| operations::execute_many(session, sql, &mut rows))
        }

        /// Runs several statements in one round trip, atomically, and returns their results.
        ///
        /// They run in order, and each sees the changes of those before. Those that are not cached
        /// are prepared first, in one more round trip, so none can name a table that another creates.
        /// If one fails, [`Error::index`] identifies it. Inside a transaction it is a savepoint.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let page = db.pipeline(&[("SELECT $1::text", &[&"title"]), ("SELECT generate_series(1, 3)", &[])])?;
        /// assert_eq!(page[0].rows[0].get::<_, &str>(0), "title");
        /// assert_eq!(page[1].count, 3);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn pipeline(&mut self, statements: &[(&str, &[&(dyn ToSql + Sync)])]) -> Result<Vec<Outcome>> {
            let results = run_as(self, Subject::Pipeline(statements), |session| operations::run_pipeline(session, statements))?;
            results.into_iter().map(|mut result| Ok(Outcome { count: result.count, rows: result.take_rows()? })).collect()
        }

        /// Runs a `COPY ... FROM STDIN` with the bytes of `data`, and returns the number of rows.
        ///
        /// If it fails, or `data` does, nothing is copied and an enclosing transaction fails, as for
        /// any statement. It creates no savepoint, which would rule out `FREEZE`.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// # let mut db = db.conn()?;
        /// # db.batch_execute("CREATE TEMP TABLE fruit (id int, name text)")?;
        /// assert_eq!(db.copy_in("COPY fruit FROM STDIN (FORMAT csv)", "1,apple\n".as_bytes())?, 1);
        /// assert_eq!(db.copy_rows("fruit", &["id", "name"], [(2, "pear")])?, 1);
        ///
        /// let mut csv = Vec::new();
        /// db.copy_out("COPY fruit TO STDOUT (FORMAT csv)", &mut csv)?;
        /// assert_eq!(csv, b"1,apple\n2,pear\n");
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn copy_in(&mut self, sql: &str, data: impl Read) -> Result<u64> {
            let mut data = data;
            run(self, sql, |session| operations::copy_in(session, sql, &mut data))
        }

        /// Runs a `COPY ... TO STDOUT` into `sink`, and returns the number of rows.
        ///
        /// If `sink` fails, the COPY is cancelled, and what a `COPY (DELETE ... RETURNING ...)` has
        /// changed is undone. Inside a transaction it is a savepoint.
        fn copy_out(&mut self, sql: &str, sink: impl Write) -> Result<u64> {
            let mut sink = sink;
            run(self, sql, |session| operations::copy_out(session, sql, &mut sink))
        }

        /// Inserts rows of [`Params`] with a binary COPY, atomically, and returns their number.
        ///
        /// It is the fastest way to load many rows. The names of the [`Table`] and its columns are
        /// quoted. If a row fails, [`Error::index`] identifies it. Inside a transaction it is a savepoint.
        fn copy_rows['t](
            &mut self,
            table: impl Into<Table<'t>>,
            columns: &[&str],
            rows: impl IntoIterator<Item = impl Params>,
        ) -> Result<u64> {
            self.try_copy_rows(table, columns, rows.into_iter().map(Ok::<_, Infallible>))
        }

        /// Like `copy_rows`, for rows that can fail; the first failure undoes everything.
        fn try_copy_rows['t](
            &mut self,
            table: impl Into<Table<'t>>,
            columns: &[&str],
            rows: impl IntoIterator<Item = Result<impl Params, impl Into<Box<dyn StdError + Send + Sync>>>>,
        ) -> Result<u64> {
            let (table, mut rows) = (table.into(), ReplayBuffer::new(rows.into_iter()));
            run(self, &table.build_copy_sql(columns), |session| {
                // A position would refer to SQL that the caller has not written.
                operations::copy_rows(session, table, columns, &mut rows).map_err(|error| error.with_statement_origin(None))
            })
        }

        /// Runs `work` in a transaction, which commits on `Ok` and rolls back on `Err` or a panic.
        ///
        /// On a [`Tx`] it is a savepoint. A closure that ends in `Ok(..)` must name its error type.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let total: i64 = db.transaction(|tx| {
        ///     tx.execute("CREATE TEMP TABLE entries (cents int) ON COMMIT DROP", &[])?;
        ///     tx.execute_many("INSERT INTO entries VALUES ($1)", [(250,), (-250,)])?;
        ///     tx.query_scalar("SELECT sum(cents) FROM entries", &[])
        /// })?;
        /// assert_eq!(total, 0);
        ///
        /// db.transaction(|tx| -> millpond::Result<()> {
        ///     tx.execute("NOTIFY entries", &[])?;
        ///     Ok(())
        /// })?;
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn transaction[T, E: From<Error>](&mut self, work: impl FnOnce(&mut Tx<'_>) -> Result<T, E>) -> Result<T, E> {
            Tx::new(acquire_for(self, Subject::Transaction)?, &TxOptions::new())?.run(work)
        }
    }

    streaming {
        /// Runs one statement, and returns its [`Rows`] as they arrive, in constant memory.
        fn query_iter -> Rows = Rows::start;

        /// Like `query_iter`, but returns an iterator that maps each row with [`FromRow`].
        fn query_iter_as[T: FromRow] -> MappedRows = MappedRows::start;

        /// Like `query_iter`, but every column is the server's text form, whatever its type.
        ///
        /// ```
        /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
        /// let mut rows = db.query_text("SELECT 1.50 AS price, ARRAY[1, 2], NULL::date", &[])?;
        /// assert_eq!(rows.columns()[0].name(), "price");
        /// let row = rows.next_row()?.unwrap();
        /// let values: Vec<Option<&str>> = (0..3).map(|index| row.get(index)).collect::<Result<_, _>>()?;
        /// assert_eq!(values, [Some("1.50"), Some("{1,2}"), None]);
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        fn query_text -> Rows = Rows::start_text;
    }
}
