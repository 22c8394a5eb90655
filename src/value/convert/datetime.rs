//! ISO 8601 dates and timestamps of the years 1 to 9999, which mean the same under every
//! `DateStyle` and `TimeZone`. Results count from 2000-01-01, as the binary representations do.

use std::ops::RangeInclusive;

const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
const SECONDS_PER_DAY: i64 = 86_400;
const MAX_FRACTION_DIGITS: usize = 6;

/// The server's `MAX_TZDISP_HOUR`.
const MAX_OFFSET_HOURS: i64 = 15;

/// Parses `YYYY-MM-DD` into days.
pub(super) fn parse_date(mut text: &str) -> Option<i32> {
    let days = read_date(&mut text)?;
    text.is_empty().then_some(days as i32)
}

/// Parses `YYYY-MM-DD HH:MM:SS[.ffffff]` into microseconds. `T` can replace the space.
pub(super) fn parse_timestamp(mut text: &str) -> Option<i64> {
    let microseconds = read_timestamp(&mut text)?;
    text.is_empty().then_some(microseconds)
}

/// Parses a timestamp that ends with `Z`, `±HH` or `±HH:MM` into microseconds in UTC.
pub(super) fn parse_timestamptz(mut text: &str) -> Option<i64> {
    let microseconds = read_timestamp(&mut text)?;
    if text == "Z" {
        return Some(microseconds);
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let hours = read_field(&mut text, &['+', '-'], 0..=MAX_OFFSET_HOURS)?;
    let minutes = if text.is_empty() { 0 } else { read_field(&mut text, &[':'], 0..=59)? };
    let offset = sign * (hours * 60 + minutes) * 60 * MICROSECONDS_PER_SECOND;
    text.is_empty().then_some(microseconds - offset)
}

fn read_timestamp(text: &mut &str) -> Option<i64> {
    let days = read_date(text)?;
    let hours = read_field(text, &[' ', 'T'], 0..=23)?;
    let minutes = read_field(text, &[':'], 0..=59)?;
    let seconds = read_field(text, &[':'], 0..=59)?;
    let mut fraction = 0;
    if let Some(remaining) = text.strip_prefix('.') {
        *text = remaining;
        let digit_count = text.bytes().take_while(u8::is_ascii_digit).count();
        let padding = MAX_FRACTION_DIGITS.checked_sub(digit_count)?;
        fraction = read_digits(text, digit_count)? * 10_i64.pow(padding as u32);
    }
    let seconds = days * SECONDS_PER_DAY + (hours * 60 + minutes) * 60 + seconds;
    Some(seconds * MICROSECONDS_PER_SECOND + fraction)
}

fn read_date(text: &mut &str) -> Option<i64> {
    let year = read_digits(text, 4).filter(|&year| year > 0)?;
    let leap_day_count = count_days_before_year(year + 1) - count_days_before_year(year) - 365;
    let month_lengths = [31, 28 + leap_day_count, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    let month_index = read_field(text, &['-'], 1..=12)? as usize - 1;
    let day = read_field(text, &['-'], 1..=month_lengths[month_index])?;
    let day_of_year = month_lengths[..month_index].iter().sum::<i64>() + day - 1;
    Some(count_days_before_year(year) - count_days_before_year(2000) + day_of_year)
}

fn count_days_before_year(year: i64) -> i64 {
    let year_count = year - 1;
    year_count * 365 + year_count / 4 - year_count / 100 + year_count / 400
}

/// Reads one of `separators`, then two digits whose value is in `range`.
fn read_field(text: &mut &str, separators: &[char], range: RangeInclusive<i64>) -> Option<i64> {
    *text = text.strip_prefix(separators)?;
    read_digits(text, 2).filter(|value| range.contains(value))
}

fn read_digits(text: &mut &str, digit_count: usize) -> Option<i64> {
    let (digits, remaining) = text.split_at_checked(digit_count)?;
    *text = remaining;
    digits.bytes().all(|digit| digit.is_ascii_digit()).then(|| digits.parse().ok())?
}
