//! Parameters and columns that are converted by the `Type` that the client supplies, as derived
//! conversions are. An outdated `Type` therefore changes the result.

use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, BytesMut};
use millpond::postgres::Row;
use millpond::postgres::types::{FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};

type ConversionResult<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// A number, encoded as an integer, as text, as hours since the Unix epoch, as the index of an enum
/// label, or as a composite whose field `net` has the number and whose other fields are 0.
#[derive(Clone, Copy, Debug)]
pub struct Parameter(pub u8);

impl ToSql for Parameter {
    fn to_sql(&self, sql_type: &Type, output: &mut BytesMut) -> ConversionResult<IsNull> {
        match (sql_type.kind(), sql_type) {
            (Kind::Enum(labels), _) => {
                output.put_slice(labels[usize::from(self.0) % labels.len()].as_bytes());
            }
            (Kind::Composite(fields), _) => {
                output.put_i32(fields.len().try_into()?);
                for field in fields {
                    output.put_u32(field.type_().oid());
                    output.put_i32(4);
                    output.put_i32(if field.name() == "net" { self.0.into() } else { 0 });
                }
            }
            (_, &Type::INT4) => output.put_i32(self.0.into()),
            (_, &Type::INT8) => output.put_i64(self.0.into()),
            (_, &Type::TEXT) => output.put_slice(self.0.to_string().as_bytes()),
            (_, &Type::TIMESTAMP | &Type::TIMESTAMPTZ) => {
                let instant = SystemTime::UNIX_EPOCH + Duration::from_hours(self.0.into());
                return instant.to_sql(sql_type, output);
            }
            _ => return Err(format!("`Parameter` has no encoding for type {sql_type}").into()),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Returns the first of `parameters`, one for each placeholder in `sql`.
pub fn bind_parameters<'a>(sql: &str, parameters: &'a [Parameter]) -> Vec<&'a (dyn ToSql + Sync)> {
    let numbered = parameters.iter().zip(1..);
    let used = numbered.take_while(|(_, number)| sql.contains(&format!("${number}")));
    used.map(|(parameter, _)| parameter as _).collect()
}

struct FormattedValue(String);

impl FromSql<'_> for FormattedValue {
    fn from_sql(sql_type: &Type, mut raw: &[u8]) -> ConversionResult<FormattedValue> {
        Ok(FormattedValue(match (sql_type.kind(), sql_type) {
            (Kind::Enum(labels), _) => format!("{} of {}", str::from_utf8(raw)?, labels.join("|")),
            (Kind::Composite(fields), _) => {
                if usize::try_from(raw.try_get_i32()?)? != fields.len() {
                    return Err(format!("the field count differs from that of {sql_type:?}").into());
                }
                let mut values = Vec::new();
                for field in fields {
                    let (_oid, length) = (raw.try_get_u32()?, raw.try_get_i32()?);
                    let bytes = usize::try_from(length).ok().and_then(|end| raw.split_off(..end));
                    let value = FormattedValue::from_sql_nullable(field.type_(), bytes)?;
                    values.push(format!("{}={}", field.name(), value.0));
                }
                format!("({})", values.join(" "))
            }
            (_, &Type::INT4) => i32::from_sql(sql_type, raw)?.to_string(),
            (_, &Type::INT8) => i64::from_sql(sql_type, raw)?.to_string(),
            (_, &Type::BOOL) => bool::from_sql(sql_type, raw)?.to_string(),
            (_, &Type::TEXT | &Type::NAME) => format!("'{}'", str::from_utf8(raw)?),
            _ => format!("{sql_type}{raw:?}"),
        }))
    }

    fn from_sql_null(_: &Type) -> ConversionResult<FormattedValue> {
        Ok(FormattedValue("NULL".into()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// Formats `rows` as `id=1 name='a'; id=2 name='b'`. A decoding error replaces its value.
pub fn format_rows(rows: &[Row]) -> String {
    let format_row = |row: &Row| {
        let columns = row.columns().iter().enumerate().map(|(index, column)| {
            let value = row.try_get::<_, FormattedValue>(index);
            let text = value.map_or_else(|error| format!("{error:?}"), |value| value.0);
            format!("{}={text}", column.name())
        });
        columns.collect::<Vec<_>>().join(" ")
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("; ")
}
