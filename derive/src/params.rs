//! Generates `impl Params`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Result;

use crate::model::{Field, Role, Struct};

pub(crate) fn expand(input: &Struct) -> Result<TokenStream> {
    let (bounds, statements): (Vec<_>, Vec<_>) = input.fields.iter().filter_map(bind_field).unzip();
    let items = quote! {
        fn bind(&self, __values: &mut millpond::Values<'_>) {
            #(#statements)*
        }
    };
    Ok(input.build_impl(quote!(millpond::Params), &bounds, items))
}

/// Returns the bounds that `field` needs and the statement that binds it, unless it is skipped.
fn bind_field(Field { member, field_type, role }: &Field) -> Option<(TokenStream, TokenStream)> {
    let borrow = quote!(millpond::postgres::types::BorrowToSql);
    Some(match role {
        Role::Skip => return None,
        Role::Flatten => (
            quote!(#field_type: millpond::Params),
            quote!(<#field_type as millpond::Params>::bind(&self.#member, __values);),
        ),
        Role::Column(column) => match &column.try_from {
            None => (
                quote!(#field_type: #borrow),
                quote!(__values.push(<#field_type as #borrow>::borrow_to_sql(&self.#member));),
            ),
            Some(target) => (
                quote! {
                    #field_type: ::core::clone::Clone,
                    #target: #borrow + ::core::convert::TryFrom<#field_type>
                },
                quote! {
                    match millpond::macro_support::convert_parameter::<#field_type, #target>(
                        &self.#member,
                    ) {
                        ::core::result::Result::Ok(__value) => {
                            __values.push(<#target as #borrow>::borrow_to_sql(&__value))
                        }
                        ::core::result::Result::Err(__failure) => __values.push(&__failure),
                    };
                },
            ),
        },
    })
}
