//! Checks the message and the span of each error that the macros report.

use crate::{Expander, expand, from_row, params};

/// Asserts that the expansion of `source` fails with `message`, at the last `span_text` in `source`.
#[track_caller]
fn assert_error(expander: Expander, source: &str, span_text: &str, message: &str) {
    let error = expand(source.parse().unwrap(), expander).expect_err(source);
    assert!(error.to_string().contains(message), "{source}: {error}");
    let start = source.rfind(span_text).unwrap();
    let span = error.span();
    assert_eq!(span.start().column..span.end().column, start..start + span_text.len(), "{source}");
}

#[test]
fn invalid_field_attribute_is_reported_at_its_key() {
    for (attributes, span_text, message) in [
        ("renam = \"x\"", "renam", "unknown field attribute `renam`"),
        ("rename_all = \"camelCase\"", "rename_all", "unknown field attribute"),
        ("rename = 5", "5", "expected string literal"),
        ("default, default", "default", "duplicate attribute `default`"),
        ("default = \"f\"", "default", "unexpected tokens after `default`"),
        ("skip, default", "default", "`default` cannot be combined with `skip`"),
        ("rename = \"x\", flatten", "flatten", "`flatten` cannot be combined with `rename`"),
        ("flatten)] #[millpond(skip", "skip", "`skip` cannot be combined with `flatten`"),
    ] {
        let source = format!("struct S {{ a: i32, #[millpond({attributes})] b: i32 }}");
        assert_error(from_row::expand, &source, span_text, message);
        assert_error(params::expand, &source, span_text, message);
    }
}

#[test]
fn invalid_struct_is_reported_at_the_cause() {
    for (source, span_text, message) in [
        ("enum Color { Red }", "Color", "only for a struct"),
        ("#[millpond(skip)] struct S {}", "skip", "unknown struct attribute `skip`"),
        ("#[millpond(rename_all = \"x\")] struct S {}", "\"x\"", "expected one of lowercase"),
        ("#[millpond(rename_all = \"x\")] struct S(i32);", "rename_all", "requires named fields"),
        ("struct S(#[millpond(default)] i32);", "default", "requires a named field"),
        ("struct S<'a> { name: &'a str }", "&'a str", "cannot borrow from the row"),
        ("struct S { a: i32, #[millpond(rename = \"a\")] other: i32 }", "other", "column \"a\""),
    ] {
        assert_error(from_row::expand, source, span_text, message);
    }
}

/// The compiler reports a missing trait at the span of the type in the generated call.
#[test]
fn generated_code_keeps_the_span_of_the_field_type() {
    fn collect_columns(tokens: proc_macro2::TokenStream, columns: &mut Vec<usize>) {
        for token in tokens {
            match token {
                proc_macro2::TokenTree::Group(group) => collect_columns(group.stream(), columns),
                _ if token.to_string() == "Unsupported" => {
                    columns.push(token.span().start().column)
                }
                _ => {}
            }
        }
    }
    for attribute in ["", "#[millpond(flatten)]", "#[millpond(try_from = \"i64\")]"] {
        let source = format!("struct S {{ {attribute} a: Unsupported }}");
        for expander in [from_row::expand as Expander, params::expand] {
            let mut columns = Vec::new();
            collect_columns(expand(source.parse().unwrap(), expander).unwrap(), &mut columns);
            columns.dedup();
            assert_eq!(columns, [source.find("Unsupported").unwrap()], "{source}");
        }
    }
}
