//! The accounts table, and the row-level security policy that isolates tenants.

use anyhow::Result;
use millpond::{Db, TxOptions};
use postgres_protocol::escape::escape_identifier;

/// FORCE applies the policy to the table owner too. If no tenant is set, no row is visible.
const CREATE_ACCOUNTS: &str = "
    CREATE TABLE accounts (id bigint PRIMARY KEY, tenant text NOT NULL, cents bigint NOT NULL CHECK (cents >= 0));
    CREATE INDEX ON accounts (tenant);
    INSERT INTO accounts
        SELECT id, CASE WHEN id <= 100 THEN 'acme' ELSE 'globex' END, 100000 FROM generate_series(1, 200) id;
    ALTER TABLE accounts ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own_rows ON accounts USING (tenant = current_setting('app.tenant', true))";

const BYPASSES_ROW_SECURITY: &str =
    "SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user";

/// Serializes catalog changes between instances that start or stop concurrently.
const LOCK_CATALOG_CHANGES: &str = "SELECT pg_advisory_xact_lock(7204118)";

pub struct Schema {
    db: Db,
    quoted_name: String,
    /// An unprivileged role, created if the database user would bypass the policy. It is dropped
    /// with this value.
    role: Option<String>,
}

impl Schema {
    /// Creates the schema `name` and its table if they are missing, and the role if one is needed.
    pub fn set_up(db: Db, name: &str) -> Result<Schema> {
        db.set_max_idle_conns(0);
        let schema = escape_identifier(name);
        let mut tx = db.begin_with(TxOptions::new().set_local("search_path", &schema))?;
        tx.batch_execute(LOCK_CATALOG_CHANGES)?;
        if tx.query_scalar("SELECT to_regnamespace($1) IS NULL", &[&schema])? {
            tx.batch_execute(&format!("CREATE SCHEMA {schema}"))?;
        }
        if tx.query_scalar("SELECT to_regclass('accounts') IS NULL", &[])? {
            tx.batch_execute(CREATE_ACCOUNTS)?;
        }
        let needs_role: bool = tx.query_scalar(BYPASSES_ROW_SECURITY, &[])?;
        let role = needs_role.then(|| format!("millpond_tenant_{:08x}", fastrand::u32(..)));
        if let Some(role) = &role {
            tx.batch_execute(&format!(
                "CREATE ROLE {role} NOLOGIN ROLE CURRENT_USER;
                 GRANT USAGE ON SCHEMA {schema} TO {role};
                 GRANT SELECT, UPDATE ON accounts TO {role}"
            ))?;
        }
        tx.commit()?;
        Ok(Schema { db, quoted_name: schema, role })
    }

    /// Returns options that set the search path and, if needed, the role for a transaction.
    pub fn tx_options(&self) -> TxOptions {
        let options = TxOptions::new().set_local("search_path", &self.quoted_name);
        match &self.role {
            Some(role) => options.set_local("role", role),
            None => options,
        }
    }
}

impl Drop for Schema {
    fn drop(&mut self) {
        let Some(role) = &self.role else { return };
        let script = format!("{LOCK_CATALOG_CHANGES}; DROP OWNED BY {role}; DROP ROLE {role}");
        if let Err(error) = self.db.batch_execute(&script) {
            log::warn!("could not drop role {role}: {error}");
        }
    }
}
