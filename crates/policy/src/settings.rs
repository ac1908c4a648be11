//! The pool's settings: one TOML document, kept in the journal.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::str::FromStr;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;

use crate::quantity::{parse_bytes, parse_share};
use crate::team::WholePool;
use crate::typed::{Tables, duration, parsed};
use crate::{Compute, HOME, Invalid, PriceSheet, Rule, Teams, Tier, did_you_mean, parse_toml};

/// The most rules allowed, since each is tried on every name in the pool.
const RULES_MAX: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "deltas")]
    pub deltas: Deltas,
    pub trash: Trash,
    pub tidy: Tidy,
    #[serde(rename = "rule", deserialize_with = "rules")]
    pub rules: Vec<Spanned<Rule>>,
    #[serde(rename = "tier")]
    pub tiers: BTreeMap<Spanned<String>, Tier>,
    #[serde(rename = "price")]
    pub prices: BTreeMap<Spanned<String>, PriceSheet>,
    pub compute: Compute,
    /// Size budgets in stored bytes, by name prefix.
    #[serde(rename = "budget", deserialize_with = "budgets")]
    pub budgets: BTreeMap<String, u64>,
    #[serde(rename = "team")]
    pub teams: Teams,
    pub pool: WholePool,
    /// The text that the settings were read from, so that a later check can name a line.
    #[serde(skip)]
    pub text: String,
}

/// When data is stored as its difference from other data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Deltas {
    #[default]
    Auto,
    Max,
    Off,
}

impl FromStr for Deltas {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "max" => Ok(Self::Max),
            "off" => Ok(Self::Off),
            _ => {
                Err(Invalid(format!("{text:?} is not a choice for deltas; write auto, max or off")))
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [trash] table")]
pub struct Trash {
    #[serde(deserialize_with = "duration")]
    pub keep: SignedDuration,
    #[serde(deserialize_with = "duration")]
    pub keep_pruned: Option<SignedDuration>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [tidy] table")]
pub struct Tidy {
    #[serde(deserialize_with = "duration")]
    pub abandoned_after: SignedDuration,
    #[serde(deserialize_with = "share")]
    pub compact_above: f64,
    #[serde(deserialize_with = "duration")]
    pub pay_back_within: SignedDuration,
}

impl Default for Trash {
    fn default() -> Self {
        Self { keep: SignedDuration::from_hours(7 * 24), keep_pruned: None }
    }
}

impl Trash {
    /// How long the trash keeps what a rule has pruned.
    pub fn for_pruned(&self) -> SignedDuration {
        self.keep_pruned.unwrap_or(self.keep.min(SignedDuration::from_hours(24)))
    }

    pub fn keeps(&self, is_pruned: bool) -> SignedDuration {
        if is_pruned { self.for_pruned() } else { self.keep }
    }

    pub fn keep_nothing(&mut self) {
        *self = Self { keep: SignedDuration::ZERO, keep_pruned: None };
    }
}

impl Default for Tidy {
    /// A 20 MiB pack that is 10% dead frees 2 MiB for about ten requests, which on S3 pays back in under a month.
    fn default() -> Self {
        Self {
            abandoned_after: SignedDuration::from_hours(24),
            compact_above: 0.1,
            pay_back_within: SignedDuration::from_hours(365 * 24),
        }
    }
}

impl Settings {
    /// What `settings show` prints for a pool that has no settings.
    pub const DEFAULT_TEXT: &str = r#"# "auto" stores differences where a cold read fetches no more than the files' size,
# "max" wherever they are smaller, and "off" never.
deltas = "auto"

[trash]
# How long a removed version can be undeleted.
keep = "7d"
# The same for one that a rule has pruned: a day, or `keep` if that is shorter.
# keep_pruned = "1d"

[tidy]
# A writer that has been silent for this long is taken for dead, and its uploads are swept.
abandoned_after = "1d"
# A pack is rewritten when more than this share of it is no longer needed.
compact_above = "10%"
# A move or a rewrite is declined unless its fees are repaid this soon.
pay_back_within = "365d"

# Without a rule, everything is kept where it is.
# [[rule]]
# name = "sft-*"
# kind = "checkpoint"
# keep = "last=5,log"
# keep_optimizer = "last=2"
# move = { to = "cool", finished = true }

# [tier.cool]
# url = "s3://bucket/prefix"
# class = "STANDARD_IA"

# [compute]
# provider = "aws"
# usd_per_hour = { H100 = 2.50 }

# [budget]
# "team-a/" = "1.5TB"

# A team has some names and some owners, and may have a budget in dollars a month.
# [team.vision]
# names = ["vision/", "clip-*"]
# owners = ["ada"]
# budget = 5000

# [pool]
# budget = 20000
"#;

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let settings = Self { text: text.into(), ..parse_toml(text)? };
        for (name, tier) in &settings.tiers {
            tier.fault(name.as_ref()).map_or(Ok(()), |fault| Err(settings.fault(name, fault)))?;
        }
        if let Some(extra) = settings.rules.get(RULES_MAX) {
            return Err(settings.fault(
                extra,
                format!("there can be {RULES_MAX} rules; join some with lists of names"),
            ));
        }
        if let Some(team) = settings.teams.without_members() {
            return Err(settings.fault(
                team,
                r#"this team has nothing; add names = ["PREFIX/"] or owners = ["USER"]"#,
            ));
        }
        settings.rules.iter().try_for_each(|rule| settings.check(rule))?;
        Ok(settings)
    }

    /// An error that names the line of one of the settings' values.
    pub fn fault<T>(&self, value: &Spanned<T>, cause: impl std::fmt::Display) -> Invalid {
        Invalid::at(&self.text, value.span(), cause)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(Spanned::as_ref)
    }

    pub fn has_dollar_budget(&self) -> bool {
        self.pool.budget.is_set() || self.teams.all().iter().any(|(_, team)| team.budget.is_set())
    }

    /// Whether reads are recorded, which they are only while a rule asks about them.
    pub fn records_reads(&self) -> bool {
        self.rules().flat_map(|rule| &rule.moves).any(|each| each.unread_for.is_some())
    }

    fn check(&self, rule: &Spanned<Rule>) -> Result<(), Invalid> {
        rule.as_ref().fault().map_or(Ok(()), |fault| Err(self.fault(rule, fault)))?;
        for each in &rule.as_ref().moves {
            let to = each.to.as_ref().as_str();
            let fault = if to == HOME {
                "versions start at home, and a rule moves them down; name another tier".into()
            } else if !self.tiers.contains_key(to) {
                let hint = did_you_mean(to, self.tiers.keys().map(|name| name.as_ref().as_str()));
                format!("there is no tier {to:?}; add a [tier.{to}] table{hint}")
            } else if each.conditions().is_empty() {
                r#"this move has no condition; add after = "30d", unread_for = "30d" or finished = true"#.into()
            } else {
                continue;
            };
            return Err(self.fault(&each.to, fault));
        }
        Ok(())
    }
}

impl Tidy {
    pub fn should_compact(&self, pack_bytes: u64, needed_bytes: u64) -> bool {
        /// Fewer dead bytes than this are only a pack's own header.
        const DEAD_BYTES_MIN: u64 = 9;
        let dead = pack_bytes.saturating_sub(needed_bytes);
        needed_bytes == 0
            || dead >= DEAD_BYTES_MIN && dead as f64 > self.compact_above * pack_bytes as f64
    }
}

fn deltas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Deltas, D::Error> {
    parsed(deserializer, str::parse::<Deltas>)
}

fn share<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    parsed(deserializer, parse_share)
}

fn rules<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Spanned<Rule>>, D::Error> {
    deserializer.deserialize_seq(Tables(PhantomData, "each rule under [[rule]], with two brackets"))
}

fn budgets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, u64>, D::Error> {
    #[derive(Deserialize)]
    struct Size(#[serde(deserialize_with = "size")] u64);

    fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        parsed(deserializer, |text| {
            parse_bytes(text).map_err(|cause| {
                Invalid(format!("{cause}; a budget in dollars goes in [pool] or [team.NAME]"))
            })
        })
    }

    let sizes = BTreeMap::<String, Size>::deserialize(deserializer)?;
    Ok(sizes
        .into_iter()
        .map(|(prefix, size)| (prefix.trim_end_matches('*').into(), size.0))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read_typed;

    #[test]
    fn the_default_text_is_the_defaults() {
        let text = Settings::DEFAULT_TEXT.into();
        assert_eq!(
            Settings::parse(Settings::DEFAULT_TEXT),
            Ok(Settings { text, ..Settings::default() })
        );
    }

    #[test]
    fn the_examples_in_the_default_text_are_valid() {
        let uncommented =
            Settings::DEFAULT_TEXT.lines().map(|line| match line.strip_prefix("# ") {
                Some(code) if code.starts_with('[') || code.contains(" = ") => code,
                _ => line,
            });
        let settings = Settings::parse(&Vec::from_iter(uncommented).join("\n")).unwrap();
        assert_eq!((settings.rules.len(), settings.budgets["team-a/"]), (1, 1_500_000_000_000));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "# café\r\n[trash]\r\nkeep = '3 days'\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin: Vec<u8> = text.chars().map(|c| c as u8).collect();
        let mac = text.replace('\n', "").into_bytes();
        for bytes in
            [[b"\xef\xbb\xbf", text.as_bytes()].concat(), [b"\xff\xfe", &utf16[..]].concat(), mac]
        {
            assert_eq!(read_typed(&bytes[..]).unwrap(), "# café\n[trash]\nkeep = '3 days'\n");
        }
        assert!(read_typed(&latin[..]).unwrap().ends_with("keep = '3 days'\n"));
        for bytes in [&utf16[..], b"name = 'caf\xe9'"] {
            assert!(read_typed(bytes).unwrap_err().0.ends_with("save the file as UTF-8"));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let message = |text| Settings::parse(text).unwrap_err().0;
        assert_eq!(
            message("[trash]\nkep = '1d'"),
            "line 2 (kep = '1d'): unknown key `kep`, expected `keep` or `keep_pruned`; did you mean `keep`?"
        );
        assert!(
            message("[trash]\n\nkeep = 7")
                .starts_with("line 3 (keep = 7): \"7\" is not a duration")
        );
        assert!(message("[trash]\nkeep = “7d”").ends_with("retype them as \""));
    }
}
