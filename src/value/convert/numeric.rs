//! The binary representation of `numeric`: four 16-bit header fields (digit count, weight, sign and
//! display scale), then the digits in base 10,000, most significant first.

use bytes::{BufMut, BytesMut};

use super::{ConvertError, ConvertResult, read_bytes, write_formatted};

const BASE: u16 = 10_000;
const DECIMAL_DIGITS_PER_DIGIT: i64 = 4;
const MAX_SCALE: u16 = 0x3FFF;

/// The largest exponent in numeric text that every server version accepts.
const MAX_EXPONENT: i64 = 1000;

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const SPECIAL_VALUES: [(u16, &str); 3] =
    [(0xC000, "NaN"), (0xD000, "Infinity"), (0xF000, "-Infinity")];

/// A validated `numeric` that borrows its digits, so that no header field sizes an allocation.
#[derive(Clone, Copy)]
pub(super) enum Numeric<'a> {
    Special(&'static str),
    Finite(Decimal<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Decimal<'a> {
    is_negative: bool,
    /// The power of [`BASE`] of the first digit.
    weight: i32,
    /// The number of decimal digits to print after the point.
    scale: u16,
    /// Empty for zero. Otherwise the first digit is not zero.
    digits: &'a [[u8; 2]],
}

impl Decimal<'_> {
    /// Returns the digit that multiplies `BASE` to the power `power`.
    fn get_digit(&self, power: i32) -> u16 {
        let index = usize::try_from(self.weight - power).ok();
        index.and_then(|index| self.digits.get(index)).map_or(0, |&digit| u16::from_be_bytes(digit))
    }

    /// Returns the power of the last stored digit.
    fn get_lowest_power(&self) -> i32 {
        self.weight + 1 - self.digits.len() as i32
    }

    fn write_sign(&self, out: &mut BytesMut) {
        if self.is_negative {
            out.put_u8(b'-');
        }
    }

    fn write_digits(&self, powers: impl Iterator<Item = i32>, out: &mut BytesMut) {
        for digit in powers.map(|power| self.get_digit(power)) {
            out.put_slice(&[1000, 100, 10, 1].map(|unit| b'0' + (digit / unit % 10) as u8));
        }
    }
}

impl<'a> Numeric<'a> {
    pub(super) fn parse(mut raw: &'a [u8]) -> ConvertResult<Numeric<'a>> {
        let digit_count = u16::from_be_bytes(read_bytes(&mut raw)?);
        let weight = i16::from_be_bytes(read_bytes(&mut raw)?);
        let sign = u16::from_be_bytes(read_bytes(&mut raw)?);
        let scale = u16::from_be_bytes(read_bytes(&mut raw)?);
        let (digits, _) = raw.as_chunks();
        if raw.len() != 2 * usize::from(digit_count)
            || scale > MAX_SCALE
            || digits.iter().any(|&digit| u16::from_be_bytes(digit) >= BASE)
        {
            return Err(ConvertError::Malformed);
        }
        if sign != POSITIVE && sign != NEGATIVE {
            let special = SPECIAL_VALUES.iter().find(|(code, _)| *code == sign);
            return special.map(|(_, text)| Numeric::Special(text)).ok_or(ConvertError::Malformed);
        }
        let zero_count = digits.iter().take_while(|&&digit| digit == [0, 0]).count();
        let digits = &digits[zero_count..];
        Ok(Numeric::Finite(Decimal {
            is_negative: sign == NEGATIVE && !digits.is_empty(),
            weight: if digits.is_empty() { 0 } else { i32::from(weight) - zero_count as i32 },
            scale,
            digits,
        }))
    }

    pub(super) fn to_integer(self) -> ConvertResult<i128> {
        let Numeric::Finite(decimal) = self else { return Err(ConvertError::OutOfRange) };
        let mut fraction_powers = decimal.get_lowest_power()..=decimal.weight.min(-1);
        if fraction_powers.any(|power| decimal.get_digit(power) != 0) {
            return Err(ConvertError::HasFraction);
        }
        let magnitude = (0..=decimal.weight).rev().try_fold(0_i128, |sum, power| {
            sum.checked_mul(BASE.into())?.checked_add(decimal.get_digit(power).into())
        });
        let magnitude = magnitude.ok_or(ConvertError::OutOfRange)?;
        Ok(if decimal.is_negative { -magnitude } else { magnitude })
    }

    /// Appends the server's text form: at most 131,072 digits before the point and 16,383 after it.
    pub(super) fn write_text(self, out: &mut BytesMut) {
        let decimal = match self {
            Numeric::Special(text) => return out.put_slice(text.as_bytes()),
            Numeric::Finite(decimal) => decimal,
        };
        decimal.write_sign(out);
        write_formatted(out, decimal.get_digit(decimal.weight.max(0)));
        decimal.write_digits((0..decimal.weight).rev(), out);
        if decimal.scale > 0 {
            out.put_u8(b'.');
            let end = out.len() + usize::from(decimal.scale);
            let digit_count = decimal.scale.div_ceil(DECIMAL_DIGITS_PER_DIGIT as u16);
            decimal.write_digits((-i32::from(digit_count)..0).rev(), out);
            out.truncate(end);
        }
    }

    /// Appends the stored digits and an exponent, for a float parser.
    pub(super) fn write_scientific(self, out: &mut BytesMut) {
        let Numeric::Finite(decimal) = self else { return self.write_text(out) };
        decimal.write_sign(out);
        out.put_slice(b"0.");
        decimal.write_digits((decimal.get_lowest_power()..=decimal.weight).rev(), out);
        let exponent = i64::from(decimal.weight + 1) * DECIMAL_DIGITS_PER_DIGIT;
        write_formatted(out, format_args!("e{exponent}"));
    }
}

/// Appends the binary representation of `text`, such as `-12.50`, `1e-7` or `NaN`.
/// Returns `None` for any other syntax, and for a value beyond the limits of the type.
pub(super) fn write_binary(text: &str, out: &mut BytesMut) -> Option<()> {
    let write_header = |out: &mut BytesMut, fields: [u16; 4]| {
        fields.into_iter().for_each(|field| out.put_u16(field));
    };
    if let Some(&(sign, _)) = SPECIAL_VALUES.iter().find(|(_, special)| *special == text) {
        write_header(out, [0, 0, sign, 0]);
        return Some(());
    }
    let (sign, text) = match text.strip_prefix('-') {
        Some(magnitude) => (NEGATIVE, magnitude),
        None => (POSITIVE, text.strip_prefix('+').unwrap_or(text)),
    };
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = i64::from(exponent.parse::<i16>().ok()?);
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let characters = || integer.bytes().chain(fraction.bytes());
    if characters().next().is_none()
        || !characters().all(|character| character.is_ascii_digit())
        || exponent.abs() >= MAX_EXPONENT
    {
        return None;
    }
    let scale = u16::try_from((fraction.len() as i64 - exponent).max(0)).ok();
    let scale = scale.filter(|&scale| scale <= MAX_SCALE)?;

    // Each decimal digit that is not zero, with its power of ten, in descending order.
    let powers = (i64::MIN..integer.len() as i64 + exponent).rev();
    let terms = characters().zip(powers).filter(|&(character, _)| character != b'0');
    let get_weight = |(_, power): (u8, i64)| power.div_euclid(DECIMAL_DIGITS_PER_DIGIT);
    let (Some(first), Some(last)) = (terms.clone().next(), terms.clone().last()) else {
        write_header(out, [0, 0, POSITIVE, scale]);
        return Some(());
    };
    let weight = i16::try_from(get_weight(first)).ok()?;
    let digit_count = u16::try_from(get_weight(first) - get_weight(last) + 1).ok()?;
    write_header(out, [digit_count, weight.cast_unsigned(), sign, scale]);

    let mut terms = terms.peekable();
    for digit_weight in (get_weight(last)..=get_weight(first)).rev() {
        let mut digit = 0;
        while let Some((character, power)) = terms.next_if(|&term| get_weight(term) == digit_weight)
        {
            let unit = 10_u16.pow(power.rem_euclid(DECIMAL_DIGITS_PER_DIGIT) as u32);
            digit += u16::from(character - b'0') * unit;
        }
        out.put_u16(digit);
    }
    Some(())
}
