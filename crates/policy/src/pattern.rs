//! The globs of rules and of `--only`.

use std::cell::LazyCell;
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
pub struct Pattern {
    matcher: GlobMatcher,
    /// Whether the glob is a plain name, which is quicker to compare than to match.
    is_literal: bool,
}

impl Pattern {
    /// Whether any pattern matches a path or a folder above it. The path is split only once, since
    /// that costs more than a match and a rule may have a hundred patterns.
    pub fn any_matches(patterns: &[Self], path: &Path) -> bool {
        let above = path.ancestors().skip(1).filter(|part| !part.as_os_str().is_empty());
        std::iter::once(path).chain(above).any(|part| {
            let split = LazyCell::new(|| Candidate::new(part));
            patterns.iter().any(|Self { matcher, is_literal }| {
                if *is_literal {
                    part.as_os_str() == matcher.glob().glob()
                } else {
                    matcher.is_match_candidate(&split)
                }
            })
        })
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
        let matcher = glob.map_err(|error| Invalid(error.to_string()))?.compile_matcher();
        Ok(Self { matcher, is_literal: as_pattern(text) == text })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.matcher.glob().fmt(f)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.matcher.glob() == other.matcher.glob()
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parsed(deserializer, str::parse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_name_matches_what_its_glob_would() {
        for path in ["a/b", "a/b/c", "a/bc", "a", "x/a/b", "A/B", "a/b/", "a//b"] {
            let matches =
                |glob: &str| Pattern::any_matches(&[glob.parse().unwrap()], Path::new(path));
            assert_eq!(matches("a/b"), matches("a/[b]"), "{path}");
            assert_eq!(matches("a/\\b"), matches("a/[b]"), "{path}");
        }
        assert!(Pattern::any_matches(&["a/b".parse().unwrap()], Path::new("a/b/c")));
    }
}
