//! Sizes and times, as programs and spreadsheets write them.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail, ensure};
use jiff::civil::DateTime;
use jiff::fmt::{rfc2822, temporal};
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use regex::Regex;

use crate::saved::quoted;

pub(super) fn number(text: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        sum.checked_mul(10)?.checked_add(digit.is_ascii_digit().then(|| digit - b'0')?.into())
    };
    text.iter().try_fold(0, add).filter(|_| !text.is_empty())
}

/// The bytes in a unit that is in lower case. `gb` is decimal; `gib`, `gi` and `g` are binary.
pub(super) fn unit_bytes(unit: &str) -> Option<u64> {
    if ["b", "byte", "bytes"].contains(&unit) {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let base: u64 =
        if rest == "b" { 1000 } else { ["", "i", "ib"].contains(&rest).then_some(1024)? };
    Some(base.pow("kmgtp".find(prefix)? as u32 + 1))
}

/// The unit of the sizes, from a title such as `Sizes in GB`.
pub(super) fn unit_in(title: &[u8]) -> Option<u64> {
    let title = String::from_utf8_lossy(title);
    unit_bytes(&Regex::new(r"(?:\bin |\()([KMGT]i?B)\b").ok()?.captures(&title)?[1].to_lowercase())
}

/// How one listing writes its sizes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct SizeStyle {
    pub(super) has_decimal_comma: bool,
    /// Whether `1G` is a thousand million bytes.
    pub(super) is_decimal: bool,
}

/// Parses a size into bytes, and says whether its own unit rounded it. `unit` applies to a bare
/// number.
pub(super) fn size(text: &[u8], unit: Option<u64>, style: SizeStyle) -> Result<(u64, bool)> {
    let (is_told, unit) = (unit.is_some(), unit.unwrap_or(1));
    if let Some(count) = number(text) {
        return Ok((count.saturating_mul(unit), false));
    }
    let typed = String::from_utf8_lossy(text).to_lowercase();
    let digits = typed.trim_end_matches(char::is_alphabetic);
    let letters = &typed[digits.len()..];
    let decimal =
        unit_bytes(&format!("{letters}b")).filter(|_| style.is_decimal && letters.len() == 1);
    let own_unit = decimal.or(unit_bytes(letters)).filter(|_| !digits.is_empty());
    let (digits, unit) = own_unit.map_or((&*typed, unit), |own| (digits.trim_end(), own));
    let is_grouped = |digits: &str, marks: &[char]| {
        let mut groups = digits.split(marks).map(str::len);
        groups.next().is_some_and(|first| (1..=3).contains(&first)) && groups.all(|rest| rest == 3)
    };
    let (marks, whole) =
        ([',', '.', ' ', '\'', '\u{a0}', '\u{202f}'], digits.strip_suffix(".0").unwrap_or(digits));
    let has_exponent = typed.contains("e+");
    let bytes = if unit == 1 && !(is_told && has_exponent) {
        let whole = whole.strip_suffix(".00").unwrap_or(whole);
        let count = if is_grouped(whole, &marks) { whole.replace(marks, "") } else { whole.into() };
        number(count.as_bytes())
    } else {
        ensure!(
            !style.has_decimal_comma
                || digits.starts_with('0')
                || !digits.contains('.')
                || !is_grouped(digits, &['.']),
            "the point in its size, {}, could mark thousands or a fraction; save the sizes in bytes, or with no thousands' marks and a decimal comma",
            quoted(text)
        );
        let before_point = digits.split('.').next().unwrap_or_default();
        let is_decimal_comma =
            digits.contains(',') && (style.has_decimal_comma || !is_grouped(before_point, &[',']));
        let count = if is_decimal_comma {
            digits.replace('.', "").replace(',', ".")
        } else {
            digits.replace(',', "")
        };
        let count = count.parse::<f64>().ok().filter(|count| (0.0..1e19).contains(count));
        count.map(|count| (count * unit as f64).round() as u64)
    };
    match bytes {
        Some(bytes) => Ok((bytes, own_unit > Some(1) || has_exponent)),
        None if text.is_empty() => bail!("it has no size"),
        None if has_exponent => bail!(
            "a spreadsheet has rounded its size to {}; use the file as it was first written, or accept that with --size-unit B",
            quoted(text)
        ),
        None => bail!(
            "its size, {}, is not a whole number of bytes; if the sizes have a unit, give it with --size-unit",
            quoted(text)
        ),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

/// Reads one file's times, in seconds. A time with no zone is UTC.
pub(crate) struct Dates {
    order: Option<DateOrder>,
    /// The first date that was read month first, before any showed the order.
    guess: Option<String>,
    now: DateTime,
}

impl Dates {
    pub(crate) fn new(order: Option<DateOrder>) -> Self {
        Self { order, guess: None, now: Offset::UTC.to_datetime(Timestamp::now()) }
    }

    /// Parses a time: ISO 8601, RFC 1123, seconds or milliseconds since 1970, or a date in numbers
    /// or as `ls` prints it.
    pub(crate) fn read(&mut self, text: &[u8]) -> Result<Option<i64>> {
        static ISO: temporal::DateTimeParser = temporal::DateTimeParser::new();
        let mut parts = text.strip_prefix(b"-").unwrap_or(text).splitn(2, |byte| *byte == b'.');
        if text.is_empty() {
            return Ok(None);
        } else if text.get(4) != Some(&b'-')
            && let Some(count) = parts.next().and_then(number)
            && parts.next().is_none_or(|fraction| number(fraction).is_some())
        {
            let seconds = if count > u32::MAX.into() { count / 1000 } else { count };
            return Ok(seconds.try_into().ok().filter(|_| text[0] != b'-'));
        }
        let civil = |time| Offset::UTC.to_timestamp(time).ok();
        let time = (ISO.parse_timestamp(text).ok())
            .or_else(|| civil(ISO.parse_datetime(text).ok()?))
            .or_else(|| rfc2822::DateTimeParser::new().parse_timestamp(text).ok())
            .or_else(|| civil(self.in_numbers(str::from_utf8(text).ok()?)?))
            .or_else(|| civil(self.of_ls(str::from_utf8(text).ok()?)?));
        time.map(|time| Some(time.as_second()))
            .ok_or_else(|| anyhow!("its time, {}, is not like 2026-11-03T14:07:09Z", quoted(text)))
    }

    fn in_numbers(&mut self, text: &str) -> Option<DateTime> {
        static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
            Regex::new(r"^([0-9]{1,4})([-/.]) ?([0-9]{1,2})[-/.] ?([0-9]{1,4})(?:[^0-9]+([0-9]{1,2})[:.]([0-9]{2})(?::([0-9]{2}))?)?").ok()
        });
        let found = DATE.as_ref()?.captures(text)?;
        let part = |at| found.get(at).and_then(|part| part.as_str().parse::<i16>().ok());
        let (first, second, third) = (part(1)?, part(3)?, part(4)?);
        let (year, month, day) = if found[1].len() == 4 {
            (first, second, third)
        } else {
            let year = if third < 100 { third + 2000 } else { third };
            let today = (self.now.year(), self.now.month().into(), i16::from(self.now.day()) + 1);
            // No file was written in the future.
            let [day_first, month_first] = [(second, first), (first, second)]
                .map(|(month, day)| month <= 12 && (year, month, day) <= today);
            if first > 12 || &found[2] == "." || day_first && !month_first && second <= 12 {
                self.order.get_or_insert(DateOrder::DayFirst);
            } else if second > 12 || month_first && !day_first {
                self.order.get_or_insert(DateOrder::MonthFirst);
            } else if self.order.is_none() && first != second {
                self.guess.get_or_insert_with(|| text.into());
            }
            // After a guess, all are read the same way, so that all can be put right at once.
            let is_day_first =
                self.order == Some(DateOrder::DayFirst) && (self.guess.is_none() || first > 12);
            if is_day_first { (year, second, first) } else { (year, first, second) }
        };
        let [hour, minute, second] = [5, 6, 7].map(|at| part(at).unwrap_or(0) as i8);
        let hour = match text.get(text.len() - 2..) {
            Some("AM" | "am") => hour % 12,
            Some("PM" | "pm") => hour % 12 + 12,
            _ => hour,
        };
        DateTime::new(year, month.try_into().ok()?, day.try_into().ok()?, hour, minute, second, 0)
            .ok()
    }

    /// Parses a date as `ls` prints it, with no year for the last six months.
    fn of_ls(&self, text: &str) -> Option<DateTime> {
        let has_year = !text.contains(':');
        let text =
            if has_year { format!("{text} 00:00") } else { format!("{text} {}", self.now.year()) };
        let formats = ["%b %d %Y %H:%M", "%d %b %Y %H:%M", "%b %d %H:%M %Y", "%d %b %H:%M %Y"];
        let time = formats.iter().find_map(|format| DateTime::strptime(format, &text).ok())?;
        let is_ahead = !has_year && time > self.now.saturating_add(1.day());
        Some(if is_ahead { time.saturating_sub(1.year()) } else { time })
    }

    /// Whether the dates that were read need [`Self::swap_day_and_month`].
    pub(crate) fn were_misread(&self) -> Result<bool> {
        let Some(guess) = &self.guess else { return Ok(false) };
        ensure!(
            self.order.is_some(),
            "its dates, such as {guess:?}, could have the day or the month first; give --date-order dmy or mdy"
        );
        Ok(self.order == Some(DateOrder::DayFirst))
    }

    /// Swaps a time's day and month. A day past the 12th was never in doubt, and stays.
    pub(crate) fn swap_day_and_month(seconds: u32) -> u32 {
        let time =
            Offset::UTC.to_datetime(Timestamp::from_second(seconds.into()).unwrap_or_default());
        let swapped = time.with().month(time.day()).day(time.month()).build();
        swapped
            .and_then(|time| Offset::UTC.to_timestamp(time))
            .map_or(seconds, |time| time.as_second() as u32)
    }
}
