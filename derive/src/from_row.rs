//! Generates `impl FromRow`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Result, Type};

use crate::model::{Column, Field, Role, Struct};

/// Collects the generated code, field by field.
struct Generator<'a> {
    /// The parameters of `resolve_columns` and `from_fields`.
    resolver: Ident,
    reader: Ident,
    bounds: Vec<TokenStream>,
    resolve_statements: Vec<TokenStream>,
    column_names: Vec<&'a str>,
    positional_count: usize,
}

pub(crate) fn expand(input: &Struct) -> Result<TokenStream> {
    let mut generator = Generator {
        resolver: Ident::new("__resolver", Span::call_site()),
        reader: Ident::new("__reader", Span::call_site()),
        bounds: Vec::new(),
        resolve_statements: Vec::new(),
        column_names: Vec::new(),
        positional_count: 0,
    };
    let values = input.fields.iter().map(|field| generator.add_field(field));
    let values = values.collect::<Result<Vec<_>>>()?;
    let members = input.fields.iter().map(|field| &field.member);
    let Generator { resolver, reader, bounds, resolve_statements, positional_count, .. } =
        generator;
    let count_check = (positional_count > 0).then(
        || quote!(millpond::macro_support::require_column_count(#resolver, #positional_count)?;),
    );
    let items = quote! {
        const IS_DERIVED: bool = true;

        fn from_row(__row: &millpond::RowRef<'_>) -> millpond::Result<Self> {
            millpond::macro_support::map_single_row(__row)
        }

        fn resolve_columns(#resolver: &mut millpond::ColumnResolver<'_>) -> millpond::Result<()> {
            #count_check
            #(#resolve_statements)*
            ::core::result::Result::Ok(())
        }

        #[inline]
        fn from_fields(
            #reader: &mut millpond::macro_support::FieldReader<'_>,
        ) -> millpond::Result<Self> {
            ::core::result::Result::Ok(Self { #(#members: #values),* })
        }
    };
    Ok(input.build_impl(quote!(millpond::FromRow), &bounds, items))
}

impl<'a> Generator<'a> {
    /// Records the bounds and the resolution of `field`, and returns the expression that reads it.
    fn add_field(&mut self, field: &'a Field) -> Result<TokenStream> {
        let field_type = &field.field_type;
        match &field.role {
            Role::Skip => Ok(self.add_default(field_type)),
            Role::Flatten => {
                let (resolver, reader) = (&self.resolver, &self.reader);
                self.bounds.push(quote!(#field_type: millpond::FromRow));
                self.resolve_statements.push(quote! {
                    millpond::macro_support::resolve_flattened_field::<#field_type>(#resolver)?;
                });
                Ok(quote!(<#field_type as millpond::FromRow>::from_fields(#reader)?))
            }
            Role::Column(column) => {
                let read_type = column.try_from.as_ref().unwrap_or(field_type);
                self.add_resolution(field, column, read_type)?;
                Ok(self.add_read(column, field_type))
            }
        }
    }

    fn add_default(&mut self, field_type: &Type) -> TokenStream {
        self.bounds.push(quote!(#field_type: ::core::default::Default));
        quote!(<#field_type as ::core::default::Default>::default())
    }

    fn add_resolution(
        &mut self,
        field: &Field,
        column: &'a Column,
        read_type: &Type,
    ) -> Result<()> {
        if let Type::Reference(_) = read_type {
            let message = "a FromRow field cannot borrow from the row; use an owned type";
            return Err(Error::new_spanned(read_type, message));
        }
        let index = match column.name.as_deref() {
            Some(name) if self.column_names.contains(&name) => {
                let message = format!("another field already reads the column {name:?}");
                return Err(Error::new_spanned(&field.member, message));
            }
            Some(name) => {
                self.column_names.push(name);
                quote!(#name)
            }
            None => {
                let index = self.positional_count;
                self.positional_count += 1;
                quote!(#index)
            }
        };
        let function =
            if column.has_default { quote!(resolve_default_field) } else { quote!(resolve_field) };
        let resolver = &self.resolver;
        self.bounds.push(quote!(#read_type: millpond::postgres::types::FromSqlOwned));
        self.resolve_statements
            .push(quote!(millpond::macro_support::#function::<#read_type>(#resolver, #index)?;));
        Ok(())
    }

    fn add_read(&mut self, column: &Column, field_type: &Type) -> TokenStream {
        // A failed `TryFrom` bound is reported at the whole call, so its receiver needs the span too.
        let mut reader = self.reader.clone();
        reader.set_span(reader.span().located_at(field_type.span()));
        let call = match &column.try_from {
            None => quote_spanned!(field_type.span()=> #reader.read_field::<#field_type>()),
            Some(source) => {
                self.bounds.push(quote! {
                    #field_type: ::core::convert::TryFrom<
                        #source,
                        Error: ::core::convert::Into<millpond::macro_support::BoxError>,
                    >
                });
                quote_spanned!(field_type.span()=> #reader.read_converted_field::<#source, #field_type>())
            }
        };
        if !column.has_default {
            return quote!(#call?);
        }
        let default = self.add_default(field_type);
        quote!(if #reader.skip_missing_field() { #default } else { #call? })
    }
}
