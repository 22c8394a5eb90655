//! A batch tool: several workers upsert a CSV file, in constant memory.
//!
//! `line_reader` decodes the file, `header` maps its fields to the columns of the `table`,
//! `value_format` normalizes dates and numbers, `batches` encodes the rows for COPY, and `load`
//! runs the workers.

mod batches;
mod demo;
mod header;
mod line_reader;
mod load;
mod table;
mod value_format;

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use batches::Batches;
use clap::Parser;
use encoding_rs::Encoding;
use example_support::{load_config, run_main};
use header::Header;
use indicatif::{ProgressBar, ProgressStyle};
use line_reader::LineReader;
use load::Loader;
use millpond::{Cancel, Db};
use table::Table;
use value_format::ValueFormat;

/// Upserts a CSV file into a table on the server in DATABASE_URL. Without arguments, runs a demo
/// that loads a generated file into a temporary schema.
///
/// The header names the columns. The delimiter is a comma, semicolon, tab or vertical bar. An empty
/// field is NULL. If several rows have the same key, the last one is kept. After an error or
/// Ctrl-C, the committed line range is printed, and it is safe to load the file again.
#[derive(Parser)]
struct Args {
    /// The file to load
    file: PathBuf,
    /// The table, as it is written in SQL
    #[arg(long)]
    table: String,
    /// The unique columns that identify a row [default: the primary key]
    #[arg(long, value_delimiter = ',')]
    key: Vec<String>,
    /// Columns of the file to skip
    #[arg(long, value_delimiter = ',')]
    ignore: Vec<String>,
    /// The number of concurrent workers, each with one connection
    #[arg(long, default_value = "4")]
    workers: NonZeroUsize,
    /// The number of rows per transaction
    #[arg(long, default_value = "10000")]
    batch: NonZeroUsize,
    /// The encoding of a file with no byte-order mark, such as windows-1252
    #[arg(long, default_value = "utf-8", value_parser = parse_encoding)]
    encoding: &'static Encoding,
    #[command(flatten)]
    value_format: ValueFormat,
}

fn parse_encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .with_context(|| format!("unknown encoding {label:?}"))
}

fn main() -> ExitCode {
    run_main(|interrupt| match std::env::args_os().len() {
        1 => demo::run(interrupt),
        _ => load_file(&Args::parse(), interrupt),
    })
}

fn load_file(args: &Args, interrupt: &Cancel) -> Result<()> {
    let path = || args.file.display().to_string();
    let file = File::open(&args.file).with_context(path)?;

    // `interrupt` cancels any running statement on the server, including one that is waiting for a
    // lock.
    let config = load_config()?.application_name("millpond load_csv");
    let db = Db::open_with(config)?.with_cancel(interrupt);
    db.set_max_open_conns(args.workers.get());
    let table = Table::describe(&db, &args.table, &args.key)?;

    let style =
        ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left, {msg}")?;
    let progress_bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let mut reader = LineReader::new(progress_bar.wrap_read(file), args.encoding);
    let header = Header::find(&mut reader, &table, &args.ignore).with_context(path)?;
    let batches = Batches::new(reader, &header, &args.value_format, args.batch.get());

    let loader = Loader::new(
        &db,
        table.build_statements(&header),
        args.value_format.tx_options(),
        &progress_bar,
    );
    let result = loader.run(batches, args.workers.get());
    progress_bar.finish_and_clear();
    println!("{} in {:.1?}", loader.committed(), progress_bar.elapsed());
    result.with_context(path)
}
