//! A Rust type for values of enum, domain and composite types.

use std::error::Error;

use bytes::BytesMut;
use millpond::postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

/// A value of any type, in the server's binary format.
#[derive(Debug)]
pub struct Encoded(pub Vec<u8>);

impl FromSql<'_> for Encoded {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Encoded(raw.to_vec()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Encoded {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
