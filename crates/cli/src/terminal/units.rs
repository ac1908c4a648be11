//! Quantities, as people read them.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rust_decimal::{Decimal, RoundingStrategy};

/// In powers of 1000, to three figures.
pub(crate) fn bytes(count: u64) -> String {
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

pub(crate) fn signed_bytes(count: i64) -> String {
    format!("{}{}", if count < 0 { "-" } else { "" }, bytes(count.unsigned_abs()))
}

/// To the cent, or to two figures when it is less than one.
pub(crate) fn usd(amount: Decimal) -> String {
    match amount.abs() {
        size if amount < Decimal::ZERO => format!("-{}", usd(size)),
        size if size.is_zero() || size >= Decimal::new(1, 2) => {
            format!(
                "${:.2}",
                amount.round_dp_with_strategy(2, RoundingStrategy::MidpointAwayFromZero)
            )
        }
        size if size < Decimal::new(1, 6) => "<$0.000001".into(),
        _ => format!("${}", amount.round_sf(2).unwrap_or(amount).normalize()),
    }
}

pub(crate) fn seconds(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.2} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub(crate) fn time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

pub(crate) fn date(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d").to_string()
}

/// `1 file`, `2 files`.
pub(crate) fn count(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_three_figures() {
        let shown = [0, 999, 1000, 9_996, 999_499, 999_500, 1_614_000_000, u64::MAX].map(bytes);
        assert_eq!(
            shown,
            ["0 B", "999 B", "1.00 kB", "10.0 kB", "999 kB", "1.00 MB", "1.61 GB", "18.4 EB"]
        );
    }

    #[test]
    fn a_small_cost_is_not_shown_as_zero() {
        let shown =
            ["0", "7741.445", "0.000123", "0.00000001"].map(|amount| usd(amount.parse().unwrap()));
        assert_eq!(shown, ["$0.00", "$7741.45", "$0.00012", "<$0.000001"]);
    }
}
