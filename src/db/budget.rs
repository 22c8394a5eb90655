//! Checks the pools of all application instances against the server's connection limits.

use std::fmt;

use super::Db;
use crate::error::{Error, ErrorKind, Result};
use crate::session::LeaseKind;
use crate::session::operations::{Query, RowLimit, run_query};

/// Selects the lowest connection limit for the session's role, and its name. Role and database
/// limits do not apply to superusers.
const LOWEST_LIMIT_SQL: &str = "
    SELECT slots, name FROM (
        SELECT pg_catalog.current_setting('max_connections')::int
             - pg_catalog.current_setting('superuser_reserved_connections')::int
             - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0),
               'max_connections minus reserved slots', true
        UNION ALL
        SELECT rolconnlimit, 'the role''s connection limit', NOT rolsuper
        FROM pg_catalog.pg_roles WHERE rolname = session_user
        UNION ALL
        SELECT datconnlimit, 'the database''s connection limit', NOT rolsuper
        FROM pg_catalog.pg_database, pg_catalog.pg_roles
        WHERE datname = pg_catalog.current_database() AND rolname = session_user
    ) AS limits (slots, name, applies)
    WHERE applies AND slots >= 0 ORDER BY slots LIMIT 1";

/// The share of connections that must stay free for deployments, migrations and administrators.
const MIN_HEADROOM_PERCENT: usize = 20;
const RECOMMENDED_HEADROOM_PERCENT: usize = 25;

/// With a smaller pool, one slow query blocks an entire instance.
const MIN_POOL_SIZE: usize = 2;

/// The combined size of identical pools, compared with the server's connection limit. `Display`
/// prints a recommendation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// The number of pools, as passed to [`Db::connection_budget`].
    pub instances: usize,
    /// This pool's maximum number of open connections; 0 means unlimited.
    pub max_open: usize,
    /// The number of connections that the server allows for this role.
    pub available: usize,
    /// The recommended action.
    pub advice: Advice,
    limited_by: String,
}

/// The recommendation of a [`Budget`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// The pools leave at least 20% of the available connections free.
    Fits,
    /// The pools leave less than 20% free. This maximum number of open connections would leave 25%.
    SetMaxOpen(usize),
    /// Even two connections per instance would leave too few free.
    UsePgBouncer,
    /// The connection goes through a pooler, so the server's limit does not apply to the
    /// application.
    BehindPooler,
}

impl Db {
    /// Checks that `instances` pools like this one fit within the server's `max_connections`, minus
    /// its reserved slots, and within any connection limit of the role or database.
    ///
    /// `instances` should be the peak number of processes, including old and new ones during a
    /// deployment.
    ///
    /// ```
    /// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
    /// let budget = db.connection_budget(4)?;
    /// if budget.advice != millpond::Advice::Fits {
    ///     log::warn!("{budget}");
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn connection_budget(&self, instances: usize) -> Result<Budget> {
        if instances == 0 {
            return Err(Error::new(ErrorKind::Usage, "`instances` must be at least 1, but is 0"));
        }
        let (mut result, is_behind_pooler) =
            self.lease(LeaseKind::Call)?.run_unreported(|session| {
                let mut query = Query { sql: LOWEST_LIMIT_SQL, params: &[], select_formats: None };
                Ok((
                    run_query(session, &mut query, RowLimit::ExactlyOne)?,
                    session.is_behind_pooler(),
                ))
            })?;
        let row = result.take_rows()?.remove(0);
        let available = row.try_get::<_, i32>(0)?.unsigned_abs() as usize;
        let max_open = self.stats().max_open_connections;
        let advice = if is_behind_pooler {
            Advice::BehindPooler
        } else {
            compute_advice(instances, max_open, available)
        };
        Ok(Budget { instances, max_open, available, advice, limited_by: row.try_get(1)? })
    }
}

fn compute_advice(instances: usize, max_open: usize, available: usize) -> Advice {
    let compute_pool_size =
        |headroom_percent: usize| available * (100 - headroom_percent) / 100 / instances;
    let max_pool_size = compute_pool_size(MIN_HEADROOM_PERCENT);
    if (1..=max_pool_size).contains(&max_open) {
        Advice::Fits
    } else if max_pool_size >= MIN_POOL_SIZE {
        Advice::SetMaxOpen(compute_pool_size(RECOMMENDED_HEADROOM_PERCENT).max(MIN_POOL_SIZE))
    } else {
        Advice::UsePgBouncer
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Budget { instances, max_open, available, limited_by, .. } = self;
        match max_open {
            0 => write!(f, "{instances} × no limit")?,
            _ => write!(f, "{instances} × {max_open} = {}", instances.saturating_mul(*max_open))?,
        }
        write!(f, " connections, and the server allows {available} ({limited_by}): ")?;
        match self.advice {
            Advice::Fits => write!(
                f,
                "within the limit, with {}% free",
                100 * (available - instances * max_open) / available
            ),
            Advice::SetMaxOpen(count) => {
                write!(f, "call set_max_open_conns({count}) to leave headroom")
            }
            Advice::UsePgBouncer => write!(f, "too few for {instances} instances; use PgBouncer"),
            Advice::BehindPooler => f.write_str(
                "this limit does not apply behind a pooler; compare the total with the pooler's \
                 max_client_conn, and the pooler's pool size with the server's limit",
            ),
        }
    }
}
