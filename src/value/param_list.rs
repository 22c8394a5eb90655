//! A parameter that expands to a list of parameters.
//!
//! The query methods see only `&dyn ToSql`, which cannot be downcast, so the expansion goes through
//! `ToSql` itself. Encoding a [`ParamList`] as an SQL type fails with [`ListLength`]. `Values` then
//! pushes one [`ListElement`] for each index, which passes that index to the list in a selector: a
//! domain over the SQL type with an empty name, which no server type has, and the index as its OID.

use std::error::Error as StdError;
use std::fmt;

use bytes::BytesMut;
use postgres::types::{BorrowToSql, Format, IsNull, Kind, ToSql, Type, to_sql_checked};

use super::encode;
use crate::error::BoxError;

/// Passes a list that was built at run time as consecutive parameters.
///
/// The elements are `Box<dyn ToSql + Sync>` (also with `+ Send`), `&dyn ToSql`, or values of one
/// `ToSql` type. Other parameters can precede and follow the list. The driver's own methods, as on
/// [`Conn::client`](crate::Conn::client), reject it.
///
/// ```
/// use millpond::ParamList;
/// use millpond::postgres::types::ToSql;
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// let params: Vec<Box<dyn ToSql + Sync>> = vec![Box::new("ab"), Box::new(2)];
/// let text: String = db.query_scalar("SELECT repeat($1, $2)", &[&ParamList(&params)])?;
/// assert_eq!(text, "abab");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ParamList<'a, T>(pub &'a [T]);

impl<T: BorrowToSql> ParamList<'_, T> {
    /// Returns the element and the SQL type that `selector` specifies, if it is a selector.
    fn select_element<'a>(&'a self, selector: &'a Type) -> Option<(&'a dyn ToSql, &'a Type)> {
        match selector.kind() {
            Kind::Domain(sql_type) if selector.name().is_empty() => {
                Some((self.0.get(selector.oid() as usize)?.borrow_to_sql(), sql_type))
            }
            _ => None,
        }
    }
}

impl<T: BorrowToSql> ToSql for ParamList<'_, T> {
    fn to_sql(&self, selector: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        let (element, sql_type) = self.select_element(selector).ok_or(ListLength(self.0.len()))?;
        match element.to_sql_checked(sql_type, out) {
            // `encode` cannot apply this rule itself, because it sees only the `ListElement`.
            Err(error) if encode::is_none(element, &error) => Ok(IsNull::Yes),
            result => result,
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, selector: &Type) -> Format {
        self.select_element(selector)
            .map_or(Format::Binary, |(element, sql_type)| element.encode_format(sql_type))
    }

    to_sql_checked!();
}

impl<T: BorrowToSql> fmt::Debug for ParamList<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(T::borrow_to_sql)).finish()
    }
}

/// The error with which a [`ParamList`] reports its length.
#[derive(Debug)]
pub(super) struct ListLength(pub(super) usize);

impl fmt::Display for ListLength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a ParamList is valid only as a direct parameter of a millpond method")
    }
}

impl StdError for ListLength {}

/// The element at `index` of `list`, which is a [`ParamList`].
#[derive(Debug)]
pub(super) struct ListElement<'a> {
    pub(super) list: &'a dyn ToSql,
    pub(super) index: usize,
}

impl ListElement<'_> {
    fn build_selector(&self, sql_type: &Type) -> Type {
        Type::new(String::new(), self.index as u32, Kind::Domain(sql_type.clone()), String::new())
    }
}

impl ToSql for ListElement<'_> {
    fn to_sql(&self, sql_type: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        self.list.to_sql_checked(&self.build_selector(sql_type), out)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, sql_type: &Type) -> Format {
        self.list.encode_format(&self.build_selector(sql_type))
    }

    to_sql_checked!();
}
