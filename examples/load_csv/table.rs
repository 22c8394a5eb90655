//! The target table, and the SQL that loads it through a staging table.

use std::fmt;

use anyhow::{Context, Result, ensure};
use millpond::Db;
use postgres_protocol::escape::escape_identifier;

use crate::header::Header;

const COLUMNS_QUERY: &str = "
    SELECT attname, format_type(atttypid, atttypmod), typcategory, attnotnull,
           EXISTS (SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND attnum = ANY (conkey))
    FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND attgenerated = ''
    ORDER BY attnum";

#[derive(Clone, Copy, PartialEq)]
pub enum TypeCategory {
    Number,
    Date,
    Other,
}

#[derive(PartialEq)]
pub struct Column {
    pub name: String,
    pub category: TypeCategory,
    sql_type: String,
    is_required: bool,
    is_key: bool,
}

pub struct Table {
    /// The name as `regclass` prints it, which is quoted for use in SQL.
    name: String,
    columns: Vec<Column>,
}

/// The statements that each batch runs in one transaction.
pub struct Statements {
    pub create_staging: String,
    pub copy: &'static str,
    pub upsert: String,
}

impl Table {
    /// Reads the columns of table `name` from the catalog. An empty `key` selects the primary key.
    pub fn describe(db: &Db, name: &str, key: &[String]) -> Result<Table> {
        let name: String = db.query_scalar("SELECT $1::text::regclass::text", &[&name])?;
        let mut columns = Vec::new();
        for row in db.query_iter_as::<(String, _, String, bool, _)>(COLUMNS_QUERY, &[&name])? {
            let (name, sql_type, category, is_not_null, is_primary_key) = row?;
            let category = match category.as_str() {
                "N" => TypeCategory::Number,
                "D" => TypeCategory::Date,
                _ => TypeCategory::Other,
            };
            let is_key = if key.is_empty() { is_primary_key } else { key.contains(&name) };
            let is_required = is_key || is_not_null;
            columns.push(Column { name, category, sql_type, is_required, is_key });
        }
        let table = Table { name, columns };
        for name in key {
            let column = table.key_columns().find(|column| column.name == *name);
            column.with_context(|| format!("--key: {name:?} is not a column of {table}"))?;
        }
        ensure!(
            table.key_columns().next().is_some(),
            "{} has no primary key; pass --key",
            table.name
        );
        Ok(table)
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.is_key)
    }

    /// Returns the column for `heading`. Without an exact match, case and separators are
    /// normalized, so `Unit Price` matches `unit_price`.
    pub fn find_column(&self, heading: &str) -> Option<&Column> {
        let normalize = |name: &str| name.to_lowercase().replace([' ', '-'], "_");
        let exact = self.columns.iter().find(|column| column.name == heading);
        exact.or_else(|| {
            self.columns.iter().find(|column| normalize(&column.name) == normalize(heading))
        })
    }

    pub fn build_statements(&self, header: &Header<'_>) -> Statements {
        let names = join_columns(header.columns(), |_, name| name);
        let key = join_columns(self.key_columns(), |_, name| name);
        // The staging table has the target's types and NOT NULL constraints, so an invalid value
        // fails in COPY, whose error includes the row number.
        let definitions = join_columns(header.columns(), |column, name| {
            format!(
                "{name} {}{}",
                column.sql_type,
                if column.is_required { " NOT NULL" } else { "" }
            )
        });
        let others = header.columns().filter(|column| !column.is_key);
        let action = match join_columns(others, |_, name| format!("{name} = excluded.{name}")) {
            changes if changes.is_empty() => "NOTHING".to_owned(),
            changes => format!("UPDATE SET {changes}"),
        };
        Statements {
            create_staging: format!(
                "CREATE TEMP TABLE csv_staging (csv_line bigint, {definitions}) ON COMMIT DROP"
            ),
            copy: "COPY pg_temp.csv_staging FROM STDIN",
            // ON CONFLICT cannot update a row twice in one statement, so select only the last row
            // per key.
            upsert: format!(
                "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE
                 SELECT DISTINCT ON ({key}) {names} FROM pg_temp.csv_staging ORDER BY {key}, csv_line DESC
                 ON CONFLICT ({key}) DO {action}",
                self.name
            ),
        }
    }
}

/// Calls `format_column` with each column and its quoted name, and joins the results with commas.
fn join_columns<'a>(
    columns: impl Iterator<Item = &'a Column>,
    format_column: impl Fn(&Column, String) -> String,
) -> String {
    let items = columns.map(|column| format_column(column, escape_identifier(&column.name)));
    items.collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({})",
            self.name,
            join_columns(self.columns.iter(), |column, _| column.name.clone())
        )
    }
}
