//! The pool's settings: one TOML document, kept in the journal.

use std::str::FromStr;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::quantity::parse_share;
use crate::{Invalid, parse_duration, parse_toml};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "deltas")]
    pub deltas: Deltas,
    pub trash: Trash,
    pub tidy: Tidy,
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
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [tidy] table")]
pub struct Tidy {
    #[serde(deserialize_with = "duration")]
    pub abandoned_after: SignedDuration,
    #[serde(deserialize_with = "share")]
    pub compact_above: f64,
}

impl Default for Trash {
    fn default() -> Self {
        Self { keep: SignedDuration::from_hours(7 * 24) }
    }
}

impl Default for Tidy {
    /// A 20 MiB pack that is 10% dead frees 2 MiB for about ten requests, which on S3 pays back in under a month.
    fn default() -> Self {
        Self { abandoned_after: SignedDuration::from_hours(24), compact_above: 0.1 }
    }
}

impl Settings {
    /// What `settings show` prints for a pool that has none.
    pub const DEFAULT_TEXT: &str = r#"# "auto" stores differences where a cold read fetches no more than the files' size,
# "max" wherever they are smaller, and "off" never.
deltas = "auto"

[trash]
# How long a removed version can be undeleted.
keep = "7d"

[tidy]
# A writer that has been silent for this long is taken for dead, and its uploads are swept.
abandoned_after = "1d"
# A pack is rewritten when more than this share of it is no longer needed.
compact_above = "10%"
"#;

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        parse_toml(text)
    }
}

impl Tidy {
    pub fn should_compact(&self, pack_bytes: u64, needed_bytes: u64) -> bool {
        /// Less than this is a pack's own header.
        const DEAD_BYTES_MIN: u64 = 9;
        let dead = pack_bytes.saturating_sub(needed_bytes);
        needed_bytes == 0
            || dead >= DEAD_BYTES_MIN && dead as f64 > self.compact_above * pack_bytes as f64
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SignedDuration, D::Error> {
    parse_duration(&as_text(deserializer)?).map_err(de::Error::custom)
}

fn deltas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Deltas, D::Error> {
    as_text(deserializer)?.parse().map_err(de::Error::custom)
}

fn share<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    parse_share(&as_text(deserializer)?).map_err(de::Error::custom)
}

/// A bare number becomes text too, so that it gets the message about units.
fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    toml::Value::deserialize(deserializer)
        .map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode_text;

    #[test]
    fn the_default_text_is_the_defaults() {
        assert_eq!(Settings::parse(Settings::DEFAULT_TEXT), Ok(Settings::default()));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "# café\r\n[trash]\r\nkeep = '3 days'\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin: Vec<u8> = text.chars().map(|c| c as u8).collect();
        let mac = text.replace('\n', "").into_bytes();
        for bytes in [
            [b"\xef\xbb\xbf", text.as_bytes()].concat(),
            [b"\xff\xfe", &utf16[..]].concat(),
            utf16,
            latin,
            mac,
        ] {
            assert_eq!(decode_text(&bytes).unwrap(), "# café\n[trash]\nkeep = '3 days'\n");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let message = |text| Settings::parse(text).unwrap_err().0;
        assert_eq!(
            message("[trash]\nkep = '1d'"),
            "line 2 (kep = '1d'): unknown key `kep`, expected `keep`"
        );
        assert!(
            message("[trash]\n\nkeep = 7")
                .starts_with("line 3 (keep = 7): \"7\" is not a duration")
        );
        assert!(message("[trash]\nkeep = “7d”").ends_with("retype them as \""));
    }
}
