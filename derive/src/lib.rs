//! The derive macros of millpond. Use them through its feature `derive`.
//!
//! The generated code refers to the crate as `millpond`. If the dependency is renamed, add
//! `use new_name as millpond;` to the module.

mod from_row;
mod model;
mod params;
#[cfg(test)]
mod tests;

use proc_macro::TokenStream;

use crate::model::Struct;

/// Implements `FromRow`. Named fields take their columns by name, and tuple fields by position.
///
/// | `#[millpond(..)]` | On | Effect |
/// |---|---|---|
/// | `rename_all = "camelCase"` | struct | converts each field's name to that case |
/// | `rename = "name"` | field | reads the column `name` |
/// | `default` | field | uses `Default::default()` if the result has no such column |
/// | `skip` | field | reads no column, and uses `Default::default()` |
/// | `flatten` | field | builds the field, which implements `FromRow`, from the same row |
/// | `try_from = "i64"` | field | reads that type, and converts it with `TryFrom` |
#[proc_macro_derive(FromRow, attributes(millpond))]
pub fn derive_from_row(input: TokenStream) -> TokenStream {
    expand(input.into(), from_row::expand).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Implements `Params`, which binds the fields in declaration order.
///
/// | `#[millpond(..)]` | Effect |
/// |---|---|
/// | `skip` | binds nothing |
/// | `flatten` | binds all the values of the field, which implements `Params` |
/// | `try_from = "i64"` | converts a clone of the field to that type with `TryFrom`, and binds it |
///
/// `rename`, `rename_all` and `default` affect only `FromRow`.
#[proc_macro_derive(Params, attributes(millpond))]
pub fn derive_params(input: TokenStream) -> TokenStream {
    expand(input.into(), params::expand).unwrap_or_else(syn::Error::into_compile_error).into()
}

type Expander = fn(&Struct) -> syn::Result<proc_macro2::TokenStream>;

fn expand(
    input: proc_macro2::TokenStream,
    expander: Expander,
) -> syn::Result<proc_macro2::TokenStream> {
    expander(&Struct::parse(syn::parse2(input)?)?)
}
