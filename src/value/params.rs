//! Rust values as the parameters of a statement, or as a row of a binary COPY.

use std::fmt;

use bytes::{BufMut, BytesMut};
use postgres::types::{BorrowToSql, Format, ToSql, Type};

use super::convert::{array, parse};
use super::encode;
use super::param_list::{ListElement, ListLength};
use crate::error::{BoxError, Error, ErrorKind, Result};

/// One row of values for `execute_many` or `copy_rows`.
///
/// Tuples of up to 16 values are rows, and so are arrays, slices, vectors and references to any of
/// them. With the feature `derive`, `#[derive(Params)]` binds a struct's fields in order. By hand:
///
/// ```
/// use millpond::{Params, Values};
///
/// struct User { id: i32, name: String }
///
/// impl Params for User {
///     fn bind(&self, values: &mut Values<'_>) {
///         values.push(&self.id).push(&self.name);
///     }
/// }
///
/// # let db = millpond::Db::open(&std::env::var("DATABASE_URL")?)?;
/// # let mut conn = db.conn()?;
/// # conn.batch_execute("CREATE TEMP TABLE users (id int, name text)")?;
/// let users = [User { id: 1, name: "Ada".into() }];
/// assert_eq!(conn.execute_many("INSERT INTO users VALUES ($1, $2)", &users)?, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Params {
    /// Pushes each value, in order.
    fn bind(&self, values: &mut Values<'_>);
}

/// Takes the values of one row from [`Params::bind`].
pub struct Values<'a> {
    types: &'a [Type],
    out: &'a mut BytesMut,
    /// The offset in `out` of a Bind's format codes. A binary COPY has none.
    formats_offset: Option<usize>,
    value_count: usize,
    copy_row: CopyRow,
    /// The first error, with the index of its value.
    failure: Option<(usize, Error)>,
}

/// The result of [`write_row`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum CopyRow {
    Written,
    /// Nothing was appended, because the row has a string that only the server can parse.
    /// [`write_parameters`] can encode the same row for an INSERT.
    NeedsTextFormat,
}

impl Values<'_> {
    /// Adds the next value. If it cannot be converted, the call fails with an error that names it.
    pub fn push(&mut self, value: &dyn ToSql) -> &mut Self {
        // A surplus value is encoded too, because it may be an empty `ParamList`.
        let sql_type = self.types.get(self.value_count).unwrap_or(&Type::UNKNOWN);
        self.out.put_i32(-1);
        let start = self.out.len();
        match encode::write_exact(value, sql_type, self.out) {
            Ok(encoding) => self.finish_value(Ok(encoding), sql_type, start),
            Err(cause) => self.push_rejected(value, sql_type, cause),
        }
        self
    }

    /// Expands `value` if it is a `ParamList`, and converts it otherwise.
    fn push_rejected(&mut self, value: &dyn ToSql, sql_type: &Type, cause: BoxError) {
        let start = self.out.len();
        if let Some(&ListLength(length)) = cause.downcast_ref() {
            self.out.truncate(start - size_of::<i32>());
            for index in 0..length {
                self.push(&ListElement { list: value, index });
            }
        } else {
            let encoding = encode::write_converted(value, sql_type, cause, self.out);
            self.finish_value(encoding, sql_type, start);
        }
    }

    /// Records the format and the length of the value at `out[start..]`, or its error.
    #[inline]
    fn finish_value(&mut self, encoding: Result<encode::Encoding>, sql_type: &Type, start: usize) {
        let result = encoding.and_then(|encoding| {
            match encoding {
                None => return Ok(()),
                Some(Format::Binary) => {}
                Some(Format::Text) => self.accept_text(sql_type, start),
            }
            array::patch_length(start, self.out).map_err(|_| {
                let (length, maximum) = (self.out.len() - start, i32::MAX);
                let message = format!("encoded value is {length} bytes; the maximum is {maximum}");
                Error::new(ErrorKind::Conversion, message)
            })
        });
        if let Err(error) = result {
            self.failure.get_or_insert((self.value_count, error));
        }
        self.value_count += 1;
    }

    /// Sets the format code of a parameter to text, or converts a COPY value to binary.
    fn accept_text(&mut self, sql_type: &Type, start: usize) {
        match self.formats_offset {
            Some(offset) if self.value_count < self.types.len() => {
                (&mut self.out[offset + 2 * self.value_count..]).put_i16(Format::Text as i16);
            }
            Some(_) => {}
            None => {
                let text = encode::take_suffix(start, self.out);
                if parse::write_binary(sql_type, &text, self.out).is_err() {
                    self.copy_row = CopyRow::NeedsTextFormat;
                }
            }
        }
    }
}

impl fmt::Debug for Values<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Values").field("types", &self.types).finish_non_exhaustive()
    }
}

/// Appends the format codes and values of a Bind. Appends nothing if it fails.
pub(crate) fn write_parameters(
    params: &(impl Params + ?Sized),
    types: &[Type],
    out: &mut BytesMut,
) -> Result<()> {
    let start = out.len();
    out.put_u16(types.len() as u16);
    let formats_offset = out.len();
    types.iter().for_each(|_| out.put_i16(Format::Binary as i16));
    let format_name = |index| format!("parameter ${}", index + 1);
    let result = write_values(params, types, Some(formats_offset), out, format_name);
    result.map(drop).inspect_err(|_| out.truncate(start))
}

/// Appends a row of a binary COPY. Appends nothing unless it returns [`CopyRow::Written`].
pub(crate) fn write_row(
    row: &(impl Params + ?Sized),
    types: &[Type],
    column_names: &[&str],
    out: &mut BytesMut,
) -> Result<CopyRow> {
    let start = out.len();
    let format_name = |index: usize| format!("column {:?}", column_names[index]);
    let result = write_values(row, types, None, out, format_name);
    if !matches!(result, Ok(CopyRow::Written)) {
        out.truncate(start);
    }
    result
}

fn write_values(
    params: &(impl Params + ?Sized),
    types: &[Type],
    formats_offset: Option<usize>,
    out: &mut BytesMut,
    format_name: impl FnOnce(usize) -> String,
) -> Result<CopyRow> {
    out.put_u16(types.len() as u16);
    let copy_row = CopyRow::Written;
    let mut values = Values { types, out, formats_offset, value_count: 0, copy_row, failure: None };
    params.bind(&mut values);
    if values.value_count != types.len() {
        let noun = if formats_offset.is_some() { "parameters" } else { "columns" };
        return Err(Error::new(
            ErrorKind::Conversion,
            format!("expected {} {noun} but got {}", types.len(), values.value_count),
        ));
    }
    match values.failure {
        Some((index, error)) => Err(error.context(format_name(index))),
        None => Ok(values.copy_row),
    }
}

impl<P: Params + ?Sized> Params for &P {
    fn bind(&self, values: &mut Values<'_>) {
        (**self).bind(values);
    }
}

impl<T: BorrowToSql> Params for [T] {
    fn bind(&self, values: &mut Values<'_>) {
        for value in self {
            values.push(value.borrow_to_sql());
        }
    }
}

impl<T: BorrowToSql, const N: usize> Params for [T; N] {
    fn bind(&self, values: &mut Values<'_>) {
        self.as_slice().bind(values);
    }
}

impl<T: BorrowToSql> Params for Vec<T> {
    fn bind(&self, values: &mut Values<'_>) {
        self.as_slice().bind(values);
    }
}

impl Params for () {
    fn bind(&self, _: &mut Values<'_>) {}
}

/// Implements `Params` for the tuple of these types, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $first_value:ident $(, $type:ident $value:ident)*) => {
        impl<$first: ToSql, $($type: ToSql),*> Params for ($first, $($type),*) {
            fn bind(&self, values: &mut Values<'_>) {
                let ($first_value, $($value),*) = self;
                values.push($first_value)$(.push($value))*;
            }
        }
        tuples!($($type $value),*);
    };
}

tuples!(A a, B b, C c, D d, E e, F f, G g, H h, I i, J j, K k, L l, M m, N n, O o, P p);
