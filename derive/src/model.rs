//! Parses and validates a struct and its `#[millpond(..)]` attributes.

use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::{Attribute, Data, DeriveInput, Error, Generics, Ident, LitStr, Member, Result, Type};

type CaseConverter = fn(&str) -> String;

const CASES: [(&str, CaseConverter); 7] = [
    ("lowercase", str::to_lowercase),
    ("UPPERCASE", str::to_uppercase),
    ("snake_case", str::to_snake_case),
    ("SCREAMING_SNAKE_CASE", str::to_shouty_snake_case),
    ("kebab-case", str::to_kebab_case),
    ("camelCase", str::to_lower_camel_case),
    ("PascalCase", str::to_upper_camel_case),
];

pub(crate) struct Struct {
    name: Ident,
    generics: Generics,
    pub(crate) fields: Vec<Field>,
}

pub(crate) struct Field {
    pub(crate) member: Member,
    pub(crate) field_type: Type,
    pub(crate) role: Role,
}

pub(crate) enum Role {
    Skip,
    Flatten,
    Column(Box<Column>),
}

pub(crate) struct Column {
    /// `None` in a tuple struct.
    pub(crate) name: Option<String>,
    pub(crate) has_default: bool,
    pub(crate) try_from: Option<Type>,
}

impl Struct {
    pub(crate) fn parse(input: DeriveInput) -> Result<Struct> {
        let Data::Struct(data) = input.data else {
            let message = "FromRow and Params can be derived only for a struct";
            return Err(Error::new_spanned(input.ident, message));
        };
        let mut convert_case = None;
        parse_attributes(&input.attrs, |key, meta| match key {
            "rename_all" if matches!(data.fields, syn::Fields::Unnamed(_)) => {
                Err(meta.error("`rename_all` requires named fields"))
            }
            "rename_all" => {
                convert_case = Some(find_case(&meta.value()?.parse()?)?);
                Ok(())
            }
            _ => {
                Err(meta.error(format!("unknown struct attribute `{key}`; expected `rename_all`")))
            }
        })?;
        let fields = data.fields.members().zip(&data.fields);
        let fields = fields.map(|(member, field)| Field::parse(member, field, convert_case));
        let fields = fields.collect::<Result<_>>()?;
        Ok(Struct { name: input.ident, generics: input.generics, fields })
    }

    /// Returns `impl trait_path for Self { items }`.
    ///
    /// `bounds` are added only to a generic struct. Otherwise the calls in `items` report a missing
    /// trait, with the span of the field's type.
    pub(crate) fn build_impl(
        &self,
        trait_path: TokenStream,
        bounds: &[TokenStream],
        items: TokenStream,
    ) -> TokenStream {
        let name = &self.name;
        let (impl_generics, type_generics, where_clause) = self.generics.split_for_impl();
        let predicates = where_clause.into_iter().flat_map(|clause| &clause.predicates);
        let bounds = if self.generics.params.is_empty() { &[] } else { bounds };
        quote! {
            #[automatically_derived]
            impl #impl_generics #trait_path for #name #type_generics
            where #(#predicates,)* #(#bounds,)*
            {
                #items
            }
        }
    }
}

impl Field {
    fn parse(
        member: Member,
        field: &syn::Field,
        convert_case: Option<CaseConverter>,
    ) -> Result<Field> {
        let mut name = field.ident.as_ref().map(|ident| {
            let name = ident.unraw().to_string();
            convert_case.map(|convert| convert(&name)).unwrap_or(name)
        });
        let (mut has_default, mut try_from, mut exclusive_role) = (false, None, None);
        let mut previous_key: Option<String> = None;
        parse_attributes(&field.attrs, |key, meta| {
            match key {
                "rename" | "default" | "flatten" if field.ident.is_none() => {
                    return Err(meta.error(format!("`{key}` requires a named field")));
                }
                "rename" => name = Some(meta.value()?.parse::<LitStr>()?.value()),
                "try_from" => try_from = Some(parse_type(meta)?),
                "default" => has_default = true,
                "skip" => exclusive_role = Some(Role::Skip),
                "flatten" => exclusive_role = Some(Role::Flatten),
                _ => {
                    return Err(meta.error(format!(
                        "unknown field attribute `{key}`; expected `rename`, `default`, `skip`, \
                         `flatten` or `try_from`"
                    )));
                }
            }
            match previous_key.replace(key.to_owned()) {
                Some(previous) if exclusive_role.is_some() => {
                    Err(meta.error(format!("`{key}` cannot be combined with `{previous}`")))
                }
                _ => Ok(()),
            }
        })?;
        let role = exclusive_role
            .unwrap_or_else(|| Role::Column(Box::new(Column { name, has_default, try_from })));
        Ok(Field { member, field_type: field.ty.clone(), role })
    }
}

/// Calls `parse_key` for each key of each `#[millpond(..)]`, and rejects duplicate keys.
fn parse_attributes(
    attributes: &[Attribute],
    mut parse_key: impl FnMut(&str, &ParseNestedMeta<'_>) -> Result<()>,
) -> Result<()> {
    let mut keys = Vec::new();
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("millpond")) {
        attribute.parse_nested_meta(|meta| {
            let key = meta.path.require_ident()?.to_string();
            if keys.contains(&key) {
                return Err(meta.error(format!("duplicate attribute `{key}`")));
            }
            parse_key(&key, &meta)?;
            if !meta.input.is_empty() && !meta.input.peek(syn::Token![,]) {
                return Err(meta.error(format!("unexpected tokens after `{key}`")));
            }
            keys.push(key);
            Ok(())
        })?;
    }
    Ok(())
}

/// Parses `= "Type"` or `= Type`.
fn parse_type(meta: &ParseNestedMeta<'_>) -> Result<Type> {
    let value = meta.value()?;
    if value.peek(LitStr) { value.parse::<LitStr>()?.parse() } else { value.parse() }
}

fn find_case(literal: &LitStr) -> Result<CaseConverter> {
    let name = literal.value();
    CASES.iter().find(|(case, _)| *case == name).map(|&(_, convert)| convert).ok_or_else(|| {
        let expected = CASES.map(|(case, _)| case).join(", ");
        Error::new_spanned(literal, format!("unknown case {name:?}; expected one of {expected}"))
    })
}
