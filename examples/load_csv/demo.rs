//! Loads a generated price list that contains several revisions of each product.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use clap::Parser;
use example_support::{TemporarySchema, load_config};
use millpond::{Cancel, Db};

use crate::{Args, load_file};

const PRODUCT_COUNT: i64 = 20_000;
const REVISION_COUNT: i32 = 5;

pub fn run(interrupt: &Cancel) -> Result<()> {
    let schema = TemporarySchema::create("load_csv")?;
    let table = format!("{}.products", schema.name);
    let db = Db::open_with(load_config()?)?.with_cancel(interrupt);
    db.batch_execute(&format!(
        "CREATE TABLE {table} (id int PRIMARY KEY, name text NOT NULL, price numeric, revision int)"
    ))?;

    let file = tempfile::NamedTempFile::new()?;
    write_price_list(BufWriter::new(file.as_file()))?;
    println!(
        "Loading {REVISION_COUNT} revisions of {PRODUCT_COUNT} products, in Excel's CSV format."
    );
    let path = file.path().to_string_lossy();
    load_file(&Args::parse_from(["load_csv", &path, "--table", &table]), interrupt)?;

    let count = format!("SELECT count(*) FROM {table} WHERE revision = $1");
    ensure!(
        db.query_scalar::<i64>(&count, &[&REVISION_COUNT])? == PRODUCT_COUNT,
        "some products do not have revision {REVISION_COUNT}"
    );
    println!("All {PRODUCT_COUNT} products have their last revision.");
    Ok(())
}

fn write_price_list(mut file: impl Write) -> Result<()> {
    write!(file, "\u{feff}ID;Name;Price;Revision\r\n")?;
    let mut ids: Vec<i64> = (1..=PRODUCT_COUNT).collect();
    for revision in 1..=REVISION_COUNT {
        fastrand::shuffle(&mut ids);
        for id in &ids {
            let price = fastrand::u32(1..100);
            write!(file, "{id};\"Crème brûlée; no. {id}\";{price}.95;{revision}\r\n")?;
        }
    }
    Ok(file.flush()?)
}
