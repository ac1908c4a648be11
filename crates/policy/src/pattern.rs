//! The globs of rules and of `--only`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use globset::{Candidate, Glob, GlobMatcher, GlobSet};
use serde::{Deserialize, Deserializer};

use crate::Invalid;
use crate::typed::parsed;

const BYTES_MAX: usize = 1024;

/// A glob, in which `*` also matches `/`. A glob that matches a folder matches all that is below
/// it.
#[derive(Debug, Clone)]
pub struct Pattern(GlobMatcher);

impl Pattern {
    /// Whether any pattern matches a path or a folder above it. The path is split only once, since
    /// that costs more than a match and a rule may have a hundred patterns.
    pub fn any_matches(patterns: &[Self], path: &Path) -> bool {
        let above = path.ancestors().skip(1).filter(|part| !part.as_os_str().is_empty());
        let mut parts = std::iter::once(path).chain(above).map(Candidate::new);
        parts.any(|part| patterns.iter().any(|pattern| pattern.0.is_match_candidate(&part)))
    }
}

/// The pattern that matches a name as it is spelt.
pub fn as_pattern(name: &str) -> String {
    globset::escape(name).replace('\\', "\\\\")
}

impl FromStr for Pattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text =
            text.trim().trim_start_matches("./").trim_start_matches('/').trim_end_matches('/');
        if !(1..=BYTES_MAX).contains(&text.len()) {
            return Err(Invalid(format!(
                "a pattern has 1 to {BYTES_MAX} bytes; write \"*\" for everything"
            )));
        }
        // A set reports a pattern that is too complex, where a matcher would panic.
        let glob = Glob::new(text).and_then(|glob| GlobSet::new([&glob]).map(|_| glob));
        glob.map(|glob| Self(glob.compile_matcher())).map_err(|error| Invalid(error.to_string()))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.glob().fmt(f)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.glob() == other.0.glob()
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parsed(deserializer, str::parse)
    }
}
