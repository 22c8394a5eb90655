//! Locale-dependent date and number formats.
//!
//! The server parses every value. This module rejects ambiguous values, which the server could
//! silently misinterpret.

use std::borrow::Cow;

use anyhow::{Result, bail};
use millpond::TxOptions;

use crate::table::TypeCategory;

#[derive(clap::Args)]
pub struct ValueFormat {
    /// The field order of a date such as 01/02/2024
    #[arg(long, value_parser = ["dmy", "mdy", "ymd"])]
    date_order: Option<String>,
    /// The decimal mark in numbers
    #[arg(long, value_parser = ["point", "comma"])]
    decimal: Option<String>,
}

impl ValueFormat {
    pub fn tx_options(&self) -> TxOptions {
        match &self.date_order {
            Some(order) => TxOptions::new().set_local("DateStyle", format!("ISO, {order}")),
            None => TxOptions::new(),
        }
    }

    /// Returns `value` in the form to send to the server, or an error if it is ambiguous.
    pub fn normalize<'v>(
        &self,
        value: &'v str,
        category: TypeCategory,
        delimiter: u8,
    ) -> Result<Cow<'v, str>> {
        match category {
            TypeCategory::Number => self.normalize_number(value.trim(), delimiter),
            TypeCategory::Date
                if self.date_order.is_none() && starts_with_day_or_month(value.trim()) =>
            {
                bail!("the date {value:?} needs --date-order dmy or --date-order mdy")
            }
            TypeCategory::Date => Ok(value.trim().into()),
            TypeCategory::Other => Ok(value.into()),
        }
    }

    fn normalize_number<'v>(&self, number: &'v str, delimiter: u8) -> Result<Cow<'v, str>> {
        match self.decimal.as_deref() {
            Some("comma") if number.contains('.') => {
                bail!("{number:?} has a point; save the file without thousands separators")
            }
            Some("comma") => Ok(number.replace(',', ".").into()),
            None if number.contains(',') => bail!(
                "{number:?} has a comma; pass --decimal comma, or save the file without thousands separators"
            ),
            // Spreadsheets delimit with semicolons in locales with a decimal comma, where 1.234
            // means 1234.
            None if delimiter == b';' && may_have_thousands_separator(number) => {
                bail!("{number:?} may have a thousands separator; if not, pass --decimal point")
            }
            _ => Ok(number.into()),
        }
    }
}

/// Returns whether `date` starts with one or two digits, a date separator and another digit.
fn starts_with_day_or_month(date: &str) -> bool {
    let digits = date.bytes().take_while(u8::is_ascii_digit).count();
    matches!(digits, 1 | 2)
        && matches!(date.as_bytes()[digits..], [b'/' | b'.' | b'-' | b' ', b'0'..=b'9', ..])
}

fn may_have_thousands_separator(number: &str) -> bool {
    number.trim_start_matches('-').split_once('.').is_some_and(|(integer_part, fraction)| {
        matches!(integer_part.len(), 1..=3) && !integer_part.starts_with('0') && fraction.len() == 3
    })
}
