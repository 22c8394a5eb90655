//! Identifiers in SQL text and in list settings.

use crate::sql::{StringSyntax, find_names, split_identifier_list};

/// Returns the sorted names in `sql`, with a slash after a schema.
fn format_names(sql: &str) -> Vec<String> {
    let names = find_names(sql, StringSyntax::Standard).into_iter();
    names.map(|n| if n.schema.is_empty() { n.name } else { n.schema + "/" + &n.name }).collect()
}

#[test]
fn find_names_folds_unquoted_names_and_removes_duplicates() {
    let names = format_names(r#"SELECT Id, ID, "Id", "a""b", "select" FROM t$1"#);
    assert_eq!(names, ["Id", "a\"b", "id", "select", "t$1"]);
}

#[test]
fn find_names_skips_reserved_words_literals_comments_and_parameters() {
    assert_eq!(format_names("SELECT 'a', $$b$$, 1.5, $1 /* c */ FROM t WHERE true -- d"), ["t"]);
}

#[test]
fn find_names_returns_qualified_name_and_each_part() {
    assert_eq!(format_names("SELECT a . /* c */ \"B\".f"), ["B", "a", "f", "B/f", "a/B"]);
    assert_eq!(format_names("SELECT t.end"), ["end", "t", "t/end"]);
}

#[test]
fn valid_identifier_list_is_unquoted_and_folded() {
    let table: [(&str, &[&str]); 4] = [
        (" ", &[]),
        (r#""$user", public"#, &["$user", "public"]),
        (r#" App ,"B, ""c""" "#, &["app", "B, \"c\""]),
        (r#""""#, &[""]),
    ];
    for (list, expected) in table {
        assert_eq!(split_identifier_list(list).unwrap(), expected, "{list}");
    }
}

#[test]
fn invalid_identifier_list_is_rejected() {
    for list in ["a,", ",a", "a,,b", "a b", "\"a", "\"a\"b"] {
        assert_eq!(split_identifier_list(list), None, "{list}");
    }
}
