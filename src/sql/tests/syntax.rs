//! Literals, comments and statement boundaries.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::parse_sql;
use crate::sql::StringSyntax::{BackslashEscapes, Standard};
use crate::sql::{StatementInfo, StringSyntax, find_names, redact_sql, split_statements};

#[track_caller]
fn assert_statements(sql: &str, syntax: StringSyntax, expected: &[&str]) {
    assert_eq!(split_statements(sql, syntax), expected);
    assert_eq!(StatementInfo::parse(sql, syntax).statement_count, expected.len(), "{sql}");
}

#[test]
fn split_statements_omits_empty_statements_and_surrounding_comments() {
    assert_statements(" ; -- a;\n/* ; */", Standard, &[]);
    let sql = "/* a */ SELECT /* ; */ 1 -- b\n;; SELECT ';', \";\", $a$;$a$";
    assert_statements(sql, Standard, &["SELECT /* ; */ 1", "SELECT ';', \";\", $a$;$a$"]);
}

#[test]
fn semicolon_in_parentheses_does_not_end_statement() {
    let rule = "CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b)";
    assert_statements(&format!("{rule}; END"), Standard, &[rule, "END"]);
}

#[test]
fn backslash_escapes_quote_only_without_standard_conforming_strings() {
    let sql = r"SELECT '\'; COMMIT; --'";
    assert_statements(sql, Standard, &[r"SELECT '\'", "COMMIT"]);
    assert_statements(sql, BackslashEscapes, &[sql]);

    let sql = r"SELECT '\''; COMMIT; --'";
    assert!(!parse_sql(sql).commits_transaction);
    assert!(StatementInfo::parse(sql, BackslashEscapes).commits_transaction);
    assert_statements(r#"SELECT "\"; END"#, BackslashEscapes, &[r#"SELECT "\""#, "END"]);
}

#[test]
fn continued_string_keeps_escape_syntax_of_first_part() {
    for separator in ["\n", "\r", " -- comment\n "] {
        let sql = format!(r"SELECT E'a'{separator}'\'; COMMIT; --'");
        assert_statements(&sql, Standard, &[&sql]);
    }
    // Without a line break, the second quote starts a new literal.
    assert_statements(r"SELECT E'a' '\'; COMMIT", Standard, &[r"SELECT E'a' '\'", "COMMIT"]);
}

#[test]
fn routine_body_ends_only_at_end_keyword_that_starts_statement() {
    for body in [
        "",
        "SELECT 1; SELECT 2;",
        "SELECT 1 AS end; SELECT 2;",
        "SELECT \"end\", t.end FROM t; SELECT 2;",
        "SELECT CASE WHEN true THEN 1 END; SELECT 1 AS case;",
    ] {
        let routine = format!("CREATE PROCEDURE p() BEGIN ATOMIC {body} END");
        let info = parse_sql(&routine);
        assert!(!info.ends_transaction && !info.is_unterminated, "{routine}");
        assert_statements(&format!("{routine}; COMMIT"), Standard, &[&routine, "COMMIT"]);
    }
}

#[test]
fn begin_atomic_as_column_and_alias_does_not_open_routine_body() {
    for sql in ["SELECT begin atomic FROM t", "CREATE VIEW v AS SELECT begin atomic FROM t"] {
        assert_statements(&format!("{sql}; COMMIT"), Standard, &[sql, "COMMIT"]);
    }
}

#[test]
fn unclosed_literal_name_comment_or_routine_body_is_unterminated() {
    for sql in [
        "SELECT 'a",
        "SELECT 'a''",
        r"SELECT E'a\'",
        "SELECT 'a'\n'b",
        "SELECT \"a",
        "SELECT $a$ b $$",
        "SELECT 1; /* a /* b */",
        "CREATE PROCEDURE p() BEGIN ATOMIC SELECT 1;",
    ] {
        assert!(parse_sql(sql).is_unterminated, "{sql}");
    }
    for sql in ["SELECT 1 -- 'a", r"SELECT 'a\'", "SELECT $1, a$b$", "/* a /* b */ */"] {
        assert!(!parse_sql(sql).is_unterminated, "{sql}");
    }
}

#[test]
fn redacted_sql_has_no_literals_or_comments_and_is_truncated() {
    let sql = "ALTER ROLE app -- was hunter1\n  PASSWORD 'hunter2' VALID UNTIL $$hunter3$$";
    assert_eq!(redact_sql(sql), "ALTER ROLE app PASSWORD '…' VALID UNTIL '…'");
    assert_eq!(redact_sql("ALTER ROLE app PASSWORD 'hunter2"), "ALTER ROLE app PASSWORD '…'");
    assert!(redact_sql(&"SELECT é, ".repeat(1_000)).len() < 510);
}

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "'", "\"", "$", "$a$", "E'", "\\", "/*", "*/", "--", "\n", "é", ";", "(", ")", " ", "do ",
    "set_config", "1", ".", "create ", "begin atomic ", "end ", "role ", "password", "=",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn arbitrary_text_is_analyzed_consistently_without_panic(
        fragments in prop::collection::vec(prop::sample::select(FRAGMENTS), 0..12),
    ) {
        let sql = fragments.concat();
        for syntax in [Standard, BackslashEscapes] {
            let statement_count = StatementInfo::parse(&sql, syntax).statement_count;
            prop_assert!(statement_count <= sql.matches(';').count() + 1);
            prop_assert_eq!(split_statements(&sql, syntax).len(), statement_count);
            prop_assert!(find_names(&sql, syntax).iter().all(|found| !found.name.is_empty()));
        }
        prop_assert!(!redact_sql(&sql).contains('\n'));
        prop_assert_eq!(crate::sql::mask_passwords(&sql).chars().count(), sql.chars().count());
    }
}
