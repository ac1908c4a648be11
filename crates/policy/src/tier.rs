//! Tiers and prices as they are written, in the settings and in the price book.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use jiff::civil::Date;
use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::typed::{bytes, duration, list, parsed, usd};
use crate::{Invalid, parse_bytes, parse_duration, parse_share, parse_usd};

/// The tier that is the pool itself.
pub const HOME: &str = "home";

const NAME_BYTES_MAX: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [tier.NAME] table")]
pub struct Tier {
    pub url: Option<Spanned<String>>,
    pub class: Option<Spanned<String>>,
    /// Whether packs in a bucket get parity, as those in a folder always do.
    pub parity: Option<bool>,
    /// The name of the tier's price in the price book.
    pub price: Option<Spanned<String>>,
    #[serde(deserialize_with = "usd")]
    pub usd_per_tb_month: Option<Decimal>,
    /// For hardware of one's own, the raw bytes that each stored byte takes. `licence_per_tb_month`
    /// is what its software costs.
    #[serde(deserialize_with = "factor")]
    pub redundancy: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub licence_per_tb_month: Option<Decimal>,
    /// The monthly cost of staff. Like `throughput_per_month`, it is paid whatever the tier holds.
    #[serde(deserialize_with = "usd")]
    pub staff_per_month: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub throughput_per_month: Option<Decimal>,
    /// When the tier's price began, if not when these settings were applied.
    #[serde(deserialize_with = "date")]
    pub since: Option<Date>,
    #[serde(deserialize_with = "duration")]
    thaw_for: Option<SignedDuration>,
}

impl Tier {
    /// How long a thawed copy stays readable.
    pub fn thaw_days(&self) -> u32 {
        self.thaw_for
            .map_or(7, |time| (time.as_secs_f64() / 86_400.0).ceil().clamp(1.0, 30_000.0) as u32)
    }

    /// What is wrong with this tier, taken by itself.
    pub(crate) fn fault(&self, name: &str) -> Option<&'static str> {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        Some(if !is_plain || !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            "a tier's name has up to 64 letters, digits, '-' and '_'"
        } else if name == HOME && (self.url.is_some() || self.class.is_some()) {
            "the home tier is the pool itself; give it only a price, or parity"
        } else if name != HOME && self.url.is_none() {
            r#"this tier has no place; add url = "/a/folder" or url = "s3://bucket/prefix""#
        } else if self.price.is_some() && self.usd_per_tb_month.is_some() {
            "this tier has two prices; keep either price or usd_per_tb_month"
        } else if self.usd_per_tb_month.is_none()
            && self.redundancy.or(self.licence_per_tb_month).is_some()
        {
            "redundancy and licence_per_tb_month are for a tier of your own; add usd_per_tb_month"
        } else {
            return None;
        })
    }
}

/// An entry of the price book, or a change to one. What it leaves out comes from the entry `like`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [price.NAME] table")]
pub struct PriceSheet {
    pub like: Option<Spanned<String>>,
    pub title: Option<String>,
    #[serde(deserialize_with = "date")]
    pub as_of: Option<Date>,
    /// Which of the entry's figures no source has confirmed. Empty if all are.
    pub unverified: Option<String>,
    /// Who sells the storage. Bytes that leave for another provider's tier pay `egress`.
    pub provider: Option<String>,
    /// The size in bytes that `storage`, `retrieval` and `egress` are prices of.
    #[serde(deserialize_with = "unit")]
    pub unit: Option<u64>,
    #[serde(deserialize_with = "month")]
    pub month: Option<Month>,
    #[serde(deserialize_with = "usd")]
    pub storage: Option<Decimal>,
    #[serde(deserialize_with = "list")]
    pub steps: Vec<PriceStep>,
    #[serde(deserialize_with = "usd")]
    pub per_1000_writes: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub per_1000_lists: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub per_1000_reads: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub retrieval: Option<Decimal>,
    #[serde(deserialize_with = "usd")]
    pub egress: Option<Decimal>,
    #[serde(deserialize_with = "duration")]
    pub minimum_duration: Option<SignedDuration>,
    /// The smallest size that an object is billed as.
    #[serde(deserialize_with = "bytes")]
    pub minimum_size: Option<u64>,
    /// Bytes added to each object, billed at the `storage` price. `overhead_online` is billed at
    /// the `online` price.
    #[serde(deserialize_with = "bytes")]
    pub overhead: Option<u64>,
    #[serde(deserialize_with = "bytes")]
    pub overhead_online: Option<u64>,
    /// The price of a thawed copy, for a unit and a month.
    #[serde(deserialize_with = "usd")]
    pub online: Option<Decimal>,
    /// The prices of thawing, by speed.
    pub thaw: BTreeMap<String, ThawPrice>,
    /// The least that a month of storage costs.
    #[serde(deserialize_with = "minimum")]
    pub minimum_per_month: Option<Minimum>,
    /// How many bytes are stored free of charge.
    #[serde(deserialize_with = "bytes")]
    pub free: Option<u64>,
    /// The share that comes off each of the entry's figures.
    #[serde(deserialize_with = "share")]
    pub discount: Option<f64>,
    /// Whether the storage's whole size is paid for, full or not.
    pub provisioned: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Minimum {
    Bytes(u64),
    Usd(Decimal),
}

impl std::str::FromStr for Minimum {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        parse_usd(text).map(Self::Usd).or(parse_bytes(text).map(Self::Bytes)).map_err(|_| {
            Invalid(format!(r#"{text:?} is not a minimum; write a size such as "1 TiB", or dollars such as 5.99"#))
        })
    }
}

fn minimum<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Minimum>, D::Error> {
    parsed(deserializer, str::parse::<Minimum>)
}

fn share<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    parsed(deserializer, parse_share)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Month {
    Calendar,
    Fixed(SignedDuration),
}

/// The price of what a month's volume has above a size.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a table such as { above = "50 TiB", storage = 0.022 }"#
)]
pub struct PriceStep {
    #[serde(deserialize_with = "bytes")]
    pub above: u64,
    #[serde(deserialize_with = "usd")]
    pub storage: Decimal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ThawPrice {
    /// The longest that the thaw takes.
    #[serde(deserialize_with = "duration")]
    pub takes: SignedDuration,
    #[serde(deserialize_with = "usd")]
    pub retrieval: Decimal,
    #[serde(deserialize_with = "usd")]
    pub per_1000: Decimal,
}

pub(crate) fn date<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Date>, D::Error> {
    parsed(deserializer, |text| {
        let date = text.trim().parse::<Date>();
        date.map_err(|_| Invalid(format!("{text:?} is not a date; write one like 2026-09-28")))
    })
}

fn factor<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Decimal>, D::Error> {
    parsed(deserializer, |text| {
        let factor =
            Decimal::from_str_exact(text.trim().trim_end_matches(['x', 'X', '×']).trim_end()).ok();
        factor.filter(|factor| (Decimal::ONE..=Decimal::TEN).contains(factor)).ok_or_else(|| {
            Invalid(format!("{text:?} is not a factor from 1 to 10; write 3 for three copies, or 1.25 for 8+2 erasure coding"))
        })
    })
}

fn unit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    parsed(deserializer, |text| {
        let bytes = parse_bytes(&format!("1{}", text.trim().trim_start_matches('1'))).ok();
        bytes
            .filter(|bytes| (1_000_000..=1 << 50).contains(bytes))
            .ok_or_else(|| Invalid(format!("{text:?} is not a unit; write GB, GiB, TB or TiB")))
    })
}

fn month<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Month>, D::Error> {
    parsed(deserializer, |text| match parse_duration(text) {
        _ if text.trim().eq_ignore_ascii_case("calendar") => Ok(Month::Calendar),
        Ok(length) if (672..=744).contains(&length.as_hours()) => Ok(Month::Fixed(length)),
        _ => Err(Invalid(format!(r#"{text:?} is not a month; write "calendar", "30d" or "730h""#))),
    })
}
