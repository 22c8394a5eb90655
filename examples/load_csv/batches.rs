//! Splits the rows after the header into batches in COPY's text format.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use csv::ByteRecord;

use crate::header::Header;
use crate::line_reader::LineReader;
use crate::value_format::ValueFormat;

/// A batch ends at this size even if it has fewer than `rows_per_batch` rows, which bounds memory.
const MAX_BATCH_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Batch {
    /// The line number at which each row starts. Never empty.
    pub lines: Vec<u64>,
    /// The rows, each with its line number as the first field.
    pub data: String,
}

pub struct Batches<'a, R> {
    csv: csv::Reader<LineReader<R>>,
    record: ByteRecord,
    header: &'a Header<'a>,
    value_format: &'a ValueFormat,
    rows_per_batch: usize,
}

impl<'a, R: Read> Batches<'a, R> {
    pub fn new(
        reader: LineReader<R>,
        header: &'a Header<'a>,
        value_format: &'a ValueFormat,
        rows_per_batch: usize,
    ) -> Batches<'a, R> {
        let mut csv = csv::ReaderBuilder::new();
        csv.delimiter(header.delimiter).has_headers(false).flexible(true);
        let csv = csv.from_reader(reader);
        Batches { csv, record: ByteRecord::new(), header, value_format, rows_per_batch }
    }

    fn read_batch(&mut self) -> Result<Option<Batch>> {
        let mut batch = Batch::default();
        while batch.lines.len() < self.rows_per_batch && batch.data.len() < MAX_BATCH_BYTES {
            let Some(line) = self.read_record()? else { break };
            if !self.is_blank_or_header() {
                self.append(line, &mut batch).with_context(|| format!("line {line}"))?;
            }
        }
        Ok(Some(batch).filter(|batch| !batch.lines.is_empty()))
    }

    /// Reads the next record and returns its starting line number, or `None` at the end of the
    /// file.
    fn read_record(&mut self) -> Result<Option<u64>> {
        let next_line = |batches: &Self| batches.header.line + batches.csv.position().line();
        let first_possible_line = next_line(self);
        self.csv.get_mut().start_row();
        let was_read = self.csv.read_byte_record(&mut self.record);
        if !was_read.with_context(|| format!("line {first_possible_line}"))? {
            return Ok(None);
        }
        // The csv crate skips blank lines before a record, so derive the start from the record's
        // last line.
        let embedded_newline_count =
            self.record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        let line = next_line(self) - embedded_newline_count as u64;
        ensure!(!self.csv.get_ref().is_at_eof(), "line {line}: a quote is never closed");
        Ok(Some(line - 1))
    }

    /// Returns whether the record is blank, or repeats the header as in concatenated files.
    fn is_blank_or_header(&self) -> bool {
        let fields = || self.record.iter().map(<[u8]>::trim_ascii);
        let names = self.header.names.iter().map(String::as_bytes);
        fields().all(<[u8]>::is_empty) || (self.record.len() > 1 && fields().eq(names))
    }

    fn append(&self, line: u64, batch: &mut Batch) -> Result<()> {
        let Header { names, fields, delimiter, is_padded, .. } = self.header;
        let (found, expected) = (self.record.len(), fields.len());
        let is_complete = fields.iter().skip(found).all(Option::is_none);
        ensure!(is_complete, "the row has {found} of the header's {expected} fields");

        batch.lines.push(line);
        batch.data += &line.to_string();
        for (index, bytes) in self.record.iter().enumerate() {
            let value = str::from_utf8(bytes).ok().context(
                "the text is not UTF-8; for a file from Excel, try --encoding windows-1252",
            )?;
            let Some(column) = fields.get(index).copied().flatten() else {
                let is_ignored = names.get(index).is_some_and(|name| !name.is_empty());
                ensure!(
                    is_ignored || value.trim().is_empty(),
                    "field {}, {value:?}, has no heading",
                    index + 1
                );
                continue;
            };
            let value = if *is_padded { value.trim() } else { value };
            let value = self.value_format.normalize(value, column.category, *delimiter);
            push_field(&mut batch.data, &value.with_context(|| format!("column {}", column.name))?);
        }
        batch.data.push('\n');
        Ok(())
    }
}

fn push_field(data: &mut String, value: &str) {
    data.push_str(if value.is_empty() { "\t\\N" } else { "\t" });
    for character in value.chars() {
        match character {
            '\\' => data.push_str(r"\\"),
            '\t' => data.push_str(r"\t"),
            '\n' => data.push_str(r"\n"),
            other => data.push(other),
        }
    }
}

impl<R: Read> Iterator for Batches<'_, R> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        self.read_batch().transpose()
    }
}
