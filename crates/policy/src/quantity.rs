//! Durations, sizes, shares and dollars, as people type them.

use jiff::{SignedDuration, Span, SpanRelativeTo};
use rust_decimal::Decimal;

use crate::Invalid;

/// Parses a duration: `7d`, `7 days`, `1.5d`, `1h 30m`. A day is 24 hours. Months and years have no
/// fixed length, and are refused.
pub fn parse_duration(text: &str) -> Result<SignedDuration, Invalid> {
    let exact = |text: &str| {
        text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()
    };
    let scaled = |(number, unit): (f64, &str)| {
        SignedDuration::try_from_secs_f64(exact(&format!("1{unit}"))?.as_secs_f64() * number).ok()
    };
    let lower = text.trim().to_lowercase().replace('\u{a0}', " ");
    let duration = match lower.as_str() {
        "0" => Some(SignedDuration::ZERO),
        // `M` means minutes to some, and months to others.
        _ if text.trim().ends_with('M') => None,
        _ if lower.contains(',') && !lower.contains(", ") => None,
        _ => exact(&lower).or_else(|| split(&lower).and_then(scaled)),
    };
    let invalid = || {
        Invalid(format!(
            "{text:?} is not a duration; write a number and a unit, such as \"90s\", \"30 min\", \"12h\", \"7d\" or \"2 weeks\""
        ))
    };
    duration.filter(|duration| !duration.is_negative()).ok_or_else(invalid)
}

/// A duration that may be long. A month is 30 days and a year 365, and `3m` is refused, since its
/// writer may mean months.
pub fn parse_age(text: &str) -> Result<SignedDuration, Invalid> {
    match split(text.trim()) {
        Some((number, "m" | "M")) => Err(Invalid(format!(
            "{text:?} could be minutes or months; write \"{number} min\" or \"{}d\"",
            number * 30.0
        ))),
        Some((number, unit)) => match unit.to_lowercase().trim_end_matches('s') {
            "month" | "mo" => parse_duration(&format!("{}d", number * 30.0)),
            "year" | "yr" | "y" => parse_duration(&format!("{}d", number * 365.0)),
            _ => parse_duration(text),
        },
        None => parse_duration(text),
    }
}

/// Shows a duration in the largest unit that leaves nothing over.
pub fn show_duration(duration: SignedDuration) -> String {
    let seconds = duration.as_secs();
    let mut units = [(86_400, "d"), (3600, "h"), (60, "min")].into_iter();
    let (size, unit) =
        units.find(|(size, _)| seconds >= *size && seconds % size == 0).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / size)
}

/// Parses dollars: `2.50`, `$2.50`. The limit keeps every product of a price within what a decimal
/// holds.
pub fn parse_usd(text: &str) -> Result<Decimal, Invalid> {
    let amount = Decimal::from_str_exact(text.trim().trim_start_matches('$').trim_start()).ok();
    amount.filter(|amount| (Decimal::ZERO..Decimal::from(1_000_000)).contains(amount)).ok_or_else(
        || {
            Invalid(format!(
                "{text:?} is not a price; write dollars, from 0 to under a million, such as 2.50"
            ))
        },
    )
}

/// Parses a size: `500GB`, `1.5 TB`, `500 GiB`. A GB is 10^9 bytes and a GiB is 2^30.
pub fn parse_bytes(text: &str) -> Result<u64, Invalid> {
    if let Some((number, unit @ ("Mb" | "Gb" | "Tb" | "Pb" | "Mib" | "Gib" | "Tib"))) =
        split(text.trim())
    {
        let unit = unit.replace('b', "B");
        return Err(Invalid(format!("{text:?} is in bits; for bytes, write \"{number} {unit}\"")));
    }
    let bytes = split(text.trim()).and_then(|(number, unit)| {
        let unit = unit.to_lowercase();
        let prefix = unit.strip_suffix('b')?;
        let (prefix, base) = prefix
            .strip_suffix('i')
            .filter(|prefix| !prefix.is_empty())
            .map_or((prefix, 1000f64), |prefix| (prefix, 1024.0));
        let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix)?;
        Some((number * base.powi(power as i32)).round() as u64)
    });
    bytes.or((text.trim() == "0").then_some(0)).ok_or_else(|| {
        Invalid(format!(
            "{text:?} is not a size; write a number and a unit, such as \"500GB\" or \"1.5 TiB\""
        ))
    })
}

/// Shows a size in powers of 1000, to three figures.
pub fn show_bytes(count: u64) -> String {
    let (mut value, mut units) =
        (count as f64, ["B", "kB", "MB", "GB", "TB", "PB", "EB"].into_iter().peekable());
    while value >= 999.5 {
        value /= 1000.0;
        units.next();
    }
    let decimals = if count < 1000 || value >= 99.95 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$} {}", units.peek().unwrap_or(&""))
}

/// Parses a percentage such as `20%` into a fraction from 0 to 1.
pub fn parse_share(text: &str) -> Result<f64, Invalid> {
    match split(text.trim()) {
        Some((percent @ ..=100.0, "%")) => Ok(percent / 100.0),
        _ => Err(Invalid(format!(
            "{text:?} is not a share; write a percentage from \"0%\" to \"100%\""
        ))),
    }
}

/// A number that is not negative, and the unit after it.
fn split(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
    Some((number.parse().ok()?, unit.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_reads_the_same_however_it_is_typed() {
        for text in
            ["36h", "1.5d", "1.5 Days", " 1 day, 12 hours ", "1d12h", "2160 min", "36\u{a0}hours"]
        {
            assert_eq!(parse_duration(text), Ok(SignedDuration::from_hours(36)), "{text}");
        }
        for text in ["7", "", "-1d", "1 month", "1M", "1,500s", "seven days", "1 day ago"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_age_may_be_in_months_or_years() {
        for (text, days) in [("1mo", 30), ("6 Months", 180), ("1y", 365), ("2 weeks", 14)] {
            assert_eq!(parse_age(text), Ok(SignedDuration::from_hours(24 * days)), "{text}");
        }
        assert!(parse_age("6m").is_err());
    }

    #[test]
    fn decimal_and_binary_sizes_differ() {
        assert_eq!(parse_bytes("1.5TB"), Ok(1_500_000_000_000));
        assert_eq!(parse_bytes("500 GiB"), Ok(500 << 30));
        assert_eq!(parse_bytes("12 b"), Ok(12));
        for text in ["500", "5 G", "-1GB", "1,5GB", "1ib", "5 Gb"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
