//! Dollars as integers, fine enough to price one byte for one millisecond.

use std::cmp::Reverse;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

use rust_decimal::Decimal;

const DIGITS: u32 = 24;
const CENT: i128 = 10i128.pow(DIGITS - 2);
/// An amount far above the rounding error of dividing prices, which must not decide a half cent.
const NOISE: i128 = 10i128.pow(DIGITS - 9);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub(crate) i128);

impl From<Decimal> for Money {
    fn from(usd: Decimal) -> Self {
        Self(match DIGITS.checked_sub(usd.scale()) {
            Some(more) => usd.mantissa().saturating_mul(10i128.pow(more)),
            None => usd.mantissa() / 10i128.pow(usd.scale() - DIGITS),
        })
    }
}

impl Money {
    pub const ZERO: Self = Self(0);

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 10f64.powi(DIGITS as i32)
    }

    /// The amount in dollars, to twelve decimal places.
    pub fn as_decimal(self) -> Decimal {
        Decimal::from_i128_with_scale(rounded(self.0, 10i128.pow(DIGITS - 12)), 12).normalize()
    }

    /// The amount in whole cents. Half a cent rounds away from zero.
    pub fn cents(self) -> i64 {
        rounded(rounded(self.0, NOISE), CENT / NOISE) as i64
    }

    /// Rounds parts to cents that add up to the cents of their sum, each within a cent of its
    /// amount. The largest remainders round up.
    pub fn cents_of_parts(parts: &[Self]) -> Vec<i64> {
        let fine = |part: &Self| rounded(part.0, NOISE);
        let mut cents =
            Vec::from_iter(parts.iter().map(|part| fine(part).div_euclid(CENT / NOISE) as i64));
        let total = parts.iter().copied().sum::<Self>().cents();
        let spare = cents.iter().fold(total, |spare, part| spare.saturating_sub(*part));
        let mut order = Vec::from_iter(0..parts.len());
        order.sort_by_key(|&at| Reverse(fine(&parts[at]).rem_euclid(CENT / NOISE)));
        order.into_iter().take(spare.max(0) as usize).for_each(|at| cents[at] += 1);
        cents
    }

    /// Multiplies in floating point, for estimates.
    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor) as i128)
    }

    /// This amount as a fraction of `whole`. `None` unless `whole` is positive.
    pub fn share_of(self, whole: Self) -> Option<f64> {
        (whole.0 > 0).then(|| self.0 as f64 / whole.0 as f64)
    }
}

fn rounded(amount: i128, unit: i128) -> i128 {
    amount.saturating_add(amount.signum() * unit / 2) / unit
}

/// `amount × part ÷ whole`, rounded down, where `part ≤ whole < 2^63`.
pub(crate) fn portion(amount: i128, part: i64, whole: i64) -> i128 {
    let (part, whole) = (i128::from(part), i128::from(whole.max(1)));
    if amount == 0 { 0 } else { amount / whole * part + amount % whole * part / whole }
}

impl Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Money {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Money {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Money {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Self::add)
    }
}
