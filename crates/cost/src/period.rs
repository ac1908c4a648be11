//! Days, months, quarters and years, in UTC.

use std::fmt;
use std::str::FromStr;

use jiff::civil::Date;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ToSpan};
use tender_policy::Invalid;

use crate::Millis;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Day,
    Month,
    Quarter,
    Year,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Period {
    unit: Unit,
    first: Date,
}

pub(crate) fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or(if time < 0 {
        Timestamp::MIN
    } else {
        Timestamp::MAX
    })
}

pub(crate) fn start_of(date: Date) -> Millis {
    date.to_zoned_datetime(TimeZone::UTC)
        .map_or(Millis::MAX, |time| time.timestamp().as_millisecond())
}

impl Period {
    pub fn around(time: Millis, unit: Unit) -> Self {
        let date = Offset::UTC.to_datetime(timestamp(time)).date();
        let month = match unit {
            Unit::Day => return Self { unit, first: date },
            Unit::Month => date.month(),
            Unit::Quarter => (date.month() - 1) / 3 * 3 + 1,
            Unit::Year => 1,
        };
        Self { unit, first: Date::new(date.year(), month, 1).unwrap_or(date) }
    }

    pub fn unit(self) -> Unit {
        self.unit
    }

    pub fn start(self) -> Millis {
        start_of(self.first)
    }

    pub fn end(self) -> Millis {
        let length = [1.day(), 1.month(), 3.months(), 1.year()][self.unit as usize];
        self.first.checked_add(length).map_or(Millis::MAX, start_of)
    }

    pub fn previous(self) -> Self {
        Self::around(self.start().saturating_sub(1), self.unit)
    }

    /// The starts of the periods that begin after `from` and before `until`.
    pub(crate) fn starts(from: Millis, until: Millis, unit: Unit) -> impl Iterator<Item = Millis> {
        let next = move |time: &Millis| {
            Some(Self::around(*time, unit).end()).filter(|end| (time + 1..until).contains(end))
        };
        std::iter::successors(Some(from), next).skip(1)
    }
}

impl FromStr for Period {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_lowercase().replace('q', "-q");
        let mut parts =
            Vec::from_iter(lower.split(['-', '/', ' ', '.']).filter(|part| !part.is_empty()));
        // Accept the year last too, as in `Q4 2026` and `11/2026`.
        if parts.len() == 2 && parts[1].len() == 4 {
            parts.reverse();
        }
        let read = || {
            let year = parts.first().filter(|year| year.len() == 4)?.parse().ok()?;
            let (unit, month, day) = match parts[1..] {
                [] => (Unit::Year, 1, 1),
                [part] => match part.strip_prefix('q') {
                    Some(quarter) => (
                        Unit::Quarter,
                        quarter.parse::<i8>().ok()?.checked_mul(3)?.checked_sub(2)?,
                        1,
                    ),
                    None => (Unit::Month, part.parse().ok()?, 1),
                },
                [month, day] => (Unit::Day, month.parse().ok()?, day.parse().ok()?),
                _ => return None,
            };
            Some(Self { unit, first: Date::new(year, month, day).ok()? })
        };
        read().ok_or_else(|| {
            Invalid(format!(
                "{text:?} is not a period; write one like 2026, 2026-Q4, 2026-11 or 2026-11-03"
            ))
        })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (year, month) = (self.first.year(), self.first.month());
        match self.unit {
            Unit::Day => write!(f, "{}", self.first),
            Unit::Month => write!(f, "{year}-{month:02}"),
            Unit::Quarter => write!(f, "{year}-Q{}", month / 3 + 1),
            Unit::Year => write!(f, "{year}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_reads_the_same_however_it_is_typed() {
        let shown = |text: &str| text.parse::<Period>().map(|period| period.to_string()).ok();
        for text in ["2026-Q4", "2026q4", " Q4 2026", "q4-2026"] {
            assert_eq!(shown(text).as_deref(), Some("2026-Q4"), "{text}");
        }
        for text in ["2026-03", "2026/3", "3/2026"] {
            assert_eq!(shown(text).as_deref(), Some("2026-03"), "{text}");
        }
        for text in
            ["", "26-03", "2026-13", "2026-Q5", "2026-Q0", "03/04/2026", "2026-02-30", "March"]
        {
            assert_eq!(shown(text), None, "{text}");
        }
        assert_eq!("2026-Q1".parse::<Period>().unwrap().previous().to_string(), "2025-Q4");
    }
}
