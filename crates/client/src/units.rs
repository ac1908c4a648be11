//! Quantities, as people read them.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rust_decimal::{Decimal, RoundingStrategy};
use tender_cost::Money;
pub use tender_policy::show_bytes as bytes;

pub fn signed_bytes(count: i64) -> String {
    format!("{}{}", if count < 0 { "-" } else { "" }, bytes(count.unsigned_abs()))
}

/// Shows dollars to the cent, or to two figures when under a cent.
pub fn usd(amount: Decimal) -> String {
    match amount.abs() {
        size if amount < Decimal::ZERO => format!("-{}", usd(size)),
        size if size.is_zero() || size >= Decimal::new(1, 2) => {
            let rounded = amount.round_dp_with_strategy(2, RoundingStrategy::MidpointAwayFromZero);
            format!("${}", grouped(&format!("{rounded:.2}")))
        }
        size if size < Decimal::new(1, 6) => "<$0.000001".into(),
        _ => format!("${}", amount.round_sf(2).unwrap_or(amount).normalize()),
    }
}

/// Shows an estimate in dollars. From $1,000 up it has no cents.
pub fn dollars(amount: f64) -> String {
    if (1000.0..1e18).contains(&amount) {
        return format!("${}", grouped(&format!("{amount:.0}")));
    }
    usd(Decimal::try_from(amount).unwrap_or(Decimal::MAX).round_dp(9))
}

/// Shows dollars for large type. From $1,000 up, cents would not fit and are left out.
pub fn headline(amount: Money) -> String {
    if amount.cents() >= 100_000 { dollars(amount.as_f64()) } else { money(amount) }
}

/// Puts commas between the thousands of a number.
pub fn grouped(number: &str) -> String {
    let (mut text, digits) = (number.to_owned(), number.find('.').unwrap_or(number.len()));
    (1..digits).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}

pub fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", bytes(bytes_per_second.ceil() as u64))
}

pub fn money(amount: Money) -> String {
    match amount.as_decimal() {
        none if none.is_zero() && amount > Money::ZERO => usd(Decimal::new(1, 12)),
        amount => usd(amount),
    }
}

/// Amounts in a column. Once their sum is a dollar, they are whole cents that add up to it.
pub fn money_parts(parts: &[Money]) -> Vec<String> {
    let is_small = parts.iter().copied().sum::<Money>().cents() < 100;
    let shown = |(part, cents): (&Money, i64)| match cents {
        _ if is_small => money(*part),
        0 if *part > Money::ZERO => "<$0.01".into(),
        _ => usd(Decimal::new(cents, 2)),
    };
    parts.iter().zip(Money::cents_of_parts(parts)).map(shown).collect()
}

pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent > 0.0 && percent < 0.05 => "<0.1%".into(),
        percent => format!("{percent:.1}%"),
    }
}

/// Shows a metric's value to four figures.
pub fn metric(value: f64) -> String {
    let size = value.abs();
    if value.fract() == 0.0 && size < 1e9 {
        format!("{value:.0}")
    } else if (1e-3..1e6).contains(&size) {
        format!("{value:.*}", (3 - size.log10().floor() as i32).max(0) as usize)
    } else {
        format!("{value:.3e}")
    }
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.2} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        ..259_200.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}

pub fn time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

pub fn date(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d").to_string()
}

pub fn dateline(remark: &str) -> String {
    format!("As of {} UTC. {remark}", Timestamp::now().strftime("%Y-%m-%d %H:%M"))
}

pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// A count with its noun: `1 file`, `2 files`.
pub fn count(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", grouped(&count.to_string()), if count == 1 { "" } else { "s" })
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
        assert_eq!(shown, ["$0.00", "$7,741.45", "$0.00012", "<$0.000001"]);
    }
}
