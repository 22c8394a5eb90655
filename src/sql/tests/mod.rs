mod effects;
mod names;
mod redaction;
mod syntax;

use super::{StatementInfo, StringSyntax};

fn parse_sql(sql: &str) -> StatementInfo {
    StatementInfo::parse(sql, StringSyntax::Standard)
}
