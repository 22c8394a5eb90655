//! The target of `copy_rows`, and the SQL that is generated for it.

use postgres_protocol::escape::escape_identifier;

use crate::error::Error;

/// A table name, as `"users"` or with its schema as `("billing", "users")`.
///
/// Each part is quoted, so case matters and a dot is part of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table<'a> {
    schema: Option<&'a str>,
    name: &'a str,
}

impl<'a, S: AsRef<str> + ?Sized> From<&'a S> for Table<'a> {
    fn from(name: &'a S) -> Table<'a> {
        Table { schema: None, name: name.as_ref() }
    }
}

impl<'a> From<(&'a str, &'a str)> for Table<'a> {
    fn from((schema, name): (&'a str, &'a str)) -> Table<'a> {
        Table { schema: Some(schema), name }
    }
}

impl Table<'_> {
    pub(crate) fn build_copy_sql(self, columns: &[&str]) -> String {
        format!("COPY {} ({}) FROM STDIN (FORMAT binary)", self.quote(), quote_names(columns, ", "))
    }

    /// Returns a query whose result columns have the types of `columns`. It is never executed.
    pub(super) fn build_select_sql(self, columns: &[&str]) -> String {
        format!("SELECT {} FROM {}", quote_names(columns, ", "), self.quote())
    }

    /// Returns an INSERT that treats identity columns as COPY does.
    pub(super) fn build_insert_sql(self, columns: &[&str]) -> String {
        let params: Vec<String> = (1..=columns.len()).map(|number| format!("${number}")).collect();
        let (table, columns, params) =
            (self.quote(), quote_names(columns, ", "), params.join(", "));
        format!("INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE VALUES ({params})")
    }

    /// Adds a hint if `error` says that a table whose name contains a dot does not exist.
    pub(super) fn explain_missing_table(self, error: Error) -> Error {
        let has_dot = self.schema.is_none() && self.name.contains('.');
        if has_dot && error.code() == Some(&postgres::error::SqlState::UNDEFINED_TABLE) {
            return error.with_hint("give a schema as (\"schema\", \"table\")");
        }
        error
    }

    /// Adds the row index from the error's context, which ends like `COPY users, line 3, column id`.
    pub(super) fn attach_row_index(self, error: Error) -> Error {
        let find_index = || {
            let context = error.as_db_error()?.where_()?;
            let (_, rest) = context.rsplit_once(&format!("COPY {}, line ", self.name))?;
            let digits = rest.split(|character: char| !character.is_ascii_digit()).next()?;
            digits.parse::<usize>().ok()?.checked_sub(1)
        };
        match find_index() {
            Some(index) => error.at("row", index),
            None => error,
        }
    }

    fn quote(self) -> String {
        let parts: Vec<&str> = self.schema.into_iter().chain([self.name]).collect();
        quote_names(&parts, ".")
    }
}

fn quote_names(names: &[&str], separator: &str) -> String {
    names.iter().map(|name| escape_identifier(name)).collect::<Vec<String>>().join(separator)
}
