//! Finds the header line, which determines the delimiter and the column order.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};

use crate::table::{Column, Table};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header may follow a title, blank lines or Excel's `sep=` line.
const MAX_HEADER_LINE: u64 = 20;

pub struct Header<'t> {
    pub line: u64,
    pub delimiter: u8,
    /// Whether a space follows the delimiter, as in `id, name`. If so, values are trimmed too.
    pub is_padded: bool,
    pub names: Vec<String>,
    /// The table column for each of `names`, or `None` if the name is blank or ignored.
    pub fields: Vec<Option<&'t Column>>,
}

impl<'t> Header<'t> {
    /// Consumes `reader` through the first line that names every key column.
    pub fn find(reader: impl Read, table: &'t Table, ignored: &[String]) -> Result<Header<'t>> {
        let lines = BufReader::new(reader).split(b'\n');
        for (line, bytes) in (1..=MAX_HEADER_LINE).zip(lines) {
            let bytes = bytes?;
            ensure!(
                !bytes.contains(&0),
                "line {line} is not text; save a workbook as CSV first, or for UTF-16 pass --encoding utf-16le"
            );
            for delimiter in DELIMITERS {
                let names = split_fields(&bytes, delimiter);
                let column =
                    |name: &str| table.find_column(name).filter(|_| !contains_name(name, ignored));
                let fields: Vec<_> = names.iter().map(|name| column(name.trim())).collect();
                if table.key_columns().all(|key| fields.contains(&Some(key))) {
                    let is_padded = names.get(1).is_some_and(|name| name.starts_with(' '));
                    let names = names.iter().map(|name| name.trim().to_owned()).collect();
                    let header = Header { line, delimiter, is_padded, names, fields };
                    header.validate(table, ignored)?;
                    return Ok(header);
                }
            }
        }
        let key: Vec<&str> = table.key_columns().map(|column| &*column.name).collect();
        bail!(
            "no header: none of the first {MAX_HEADER_LINE} lines names the key ({})",
            key.join(", ")
        )
    }

    fn validate(&self, table: &Table, ignored: &[String]) -> Result<()> {
        let line = self.line;
        for (index, (name, field)) in self.names.iter().zip(&self.fields).enumerate() {
            match field {
                Some(_) if self.fields[..index].contains(field) => {
                    bail!("line {line}: the header has {name:?} twice")
                }
                None if !name.is_empty() && !contains_name(name, ignored) => {
                    bail!(
                        "line {line}: the header has {name:?}, which is not a column of {table}; to skip it, pass --ignore {name:?}"
                    )
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn columns(&self) -> impl Iterator<Item = &'t Column> {
        self.fields.iter().flatten().copied()
    }
}

fn contains_name(name: &str, names: &[String]) -> bool {
    names.iter().any(|other| other == name)
}

fn split_fields(line: &[u8], delimiter: u8) -> Vec<String> {
    let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).from_reader(line);
    let names = reader.byte_headers().into_iter().flatten();
    names.map(|name| String::from_utf8_lossy(name).into_owned()).collect()
}
