//! Type names for error messages.

use postgres::types::{Kind, Type};

/// Returns the name of `T` without module paths.
pub(super) fn format_rust_type<T>() -> String {
    strip_module_paths(std::any::type_name::<T>())
}

/// Turns `core::option::Option<alloc::string::String>` into `Option<String>`.
pub(super) fn strip_module_paths(name: &str) -> String {
    name.split_inclusive(['<', '(', '[', ',', ' ', '&'])
        .map(|token| token.rsplit("::").next().unwrap_or(token))
        .collect()
}

/// Returns the name of `sql_type` as SQL writes it: `int4[]` instead of `_int4`.
pub(super) fn format_sql_type(sql_type: &Type) -> String {
    match sql_type.kind() {
        Kind::Array(element) if sql_type.name().starts_with('_') => format!("{element}[]"),
        _ => sql_type.to_string(),
    }
}
