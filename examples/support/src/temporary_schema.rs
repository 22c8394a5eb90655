//! A schema that exists while an example runs.

use std::time::Duration;

use anyhow::Result;
use millpond::Db;

use crate::load_config;

/// A uniquely named schema. Dropping this value drops the schema and its contents.
pub struct TemporarySchema {
    /// Safe to use in SQL without quoting.
    pub name: String,
    /// A separate pool, because the example's pool may be closed or cancelled before cleanup.
    db: Db,
}

impl TemporarySchema {
    /// Creates a schema named after `example`, which must be a lowercase SQL identifier.
    pub fn create(example: &str) -> Result<TemporarySchema> {
        let name = format!("millpond_{example}_{:08x}", fastrand::u32(..));
        let db = Db::open_with(load_config()?)?.with_timeout(Duration::from_secs(30));
        db.set_max_idle_conns(0);
        db.batch_execute(&format!("CREATE SCHEMA {name}"))?;
        Ok(TemporarySchema { name, db })
    }
}

impl Drop for TemporarySchema {
    fn drop(&mut self) {
        if let Err(error) = self.db.batch_execute(&format!("DROP SCHEMA {} CASCADE", self.name)) {
            log::warn!("could not drop schema {}: {error}", self.name);
        }
    }
}
