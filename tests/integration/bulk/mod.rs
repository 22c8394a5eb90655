//! Bulk calls (`execute_many`, `pipeline` and COPY) against a real server.

mod copy_rows;
mod copy_streams;
mod deadlines;
mod execute_many;
mod memory;
mod pipeline;

use bytes::BytesMut;
use millpond::postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::queries::fixture::panic_in_callback;

/// A number of `build_wide_row` rows that fills several chunks.
const MULTI_CHUNK_ROWS: i32 = 1000;

fn build_wide_row(id: i32) -> (i32, &'static str) {
    static NAME: [u8; 1000] = [b'x'; 1000];
    (id, str::from_utf8(&NAME).unwrap())
}

/// A parameter whose `to_sql` panics after writing part of its encoding.
#[derive(Debug)]
struct PanickingValue;

impl ToSql for PanickingValue {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Send + Sync>> {
        out.extend_from_slice(&[0, 0]);
        panic_in_callback()
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
