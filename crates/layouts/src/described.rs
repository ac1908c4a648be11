//! A layout that a user has described in `tender.toml`.

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::evidence::{Judged, torn};
use crate::names::{name_of, numbers_in, step_in};
use crate::{Candidate, Certainty, Evidence, Facts, Form, Holds, is_by_product};

const STEP: &str = "{step}";
const NAME: &str = "{name}";
const PATTERN_BYTES_MAX: usize = 1024;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserLayout {
    name: Option<String>,
    pattern: Pattern,
    marker: Option<Pattern>,
    weights: Option<Patterns>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a pattern in quotes, or a list of them")]
enum Patterns {
    One(Pattern),
    Many(Vec<Pattern>),
}

/// A glob. Without a `/` it matches a name at any depth.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Pattern {
    text: String,
    /// The compiled pattern, in which `{step}` matches any run of characters that starts with a
    /// digit.
    glob: GlobMatcher,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        let text = typed.trim().trim_start_matches("./").trim_end_matches('/');
        if text.is_empty()
            || text.len() > PATTERN_BYTES_MAX
            || text.starts_with('/')
            || text.split('/').any(|part| part == "..")
            || text.contains('\\')
        {
            return Err(format!(
                "a pattern is a path inside --out, with `/` between its parts, of 1 to {PATTERN_BYTES_MAX} bytes"
            ));
        }
        let plain = text.replace(STEP, "[0-9]*").replace(NAME, "*");
        let mut braced = plain.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        if let Some(word) = braced.find(|inside| !inside.contains(',')) {
            return Err(format!(
                "{{{word}}} is not known; write {STEP} for a number, or * for anything"
            ));
        }
        let glob = GlobBuilder::new(&plain).literal_separator(true).build();
        let glob = glob.map_err(|error| format!("{text:?} is not a pattern: {}", error.kind()))?;
        Ok(Self { text: text.into(), glob: glob.compile_matcher() })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl Pattern {
    fn matches(&self, path: &str) -> bool {
        let path = if self.text.contains('/') { path } else { name_of(path) };
        self.glob.is_match(path) && (!self.text.contains(STEP) || self.digits(path).is_some())
    }

    /// The digits in `path` that stand for `{step}`: the number that has the pattern's own text on
    /// both sides.
    fn digits<'a>(&self, path: &'a str) -> Option<&'a str> {
        const WILD: [char; 6] = ['*', '?', '[', ']', '{', '}'];
        let (before, after) = self.text.split_once(STEP)?;
        let (before, is_last) = (before.rsplit(WILD).next()?, after.is_empty());
        let after = after.split(WILD).next()?;
        let mut places = numbers_in(path).map(|number| number.at);
        let at = places.find(|at| {
            path[..at.start].ends_with(before)
                && path[at.end..].starts_with(after)
                && (!is_last || at.end == path.len())
        })?;
        Some(&path[at])
    }
}

impl UserLayout {
    pub(crate) fn matches(&self, path: &str) -> bool {
        let is_marker = self
            .marker
            .as_ref()
            .is_some_and(|marker| marker.text.contains('{') && marker.matches(path));
        self.pattern.matches(path) && !is_marker
    }

    pub(crate) fn holds(&self, file: &str) -> Option<Holds> {
        let patterns = match self.weights.as_ref()? {
            Patterns::One(pattern) => std::slice::from_ref(pattern),
            Patterns::Many(patterns) => patterns,
        };
        let is_in = |path: &str| patterns.iter().any(|pattern| pattern.matches(path));
        let is_weights = is_in(file) || file.match_indices('/').any(|(end, _)| is_in(&file[..end]));
        Some(if is_weights { Holds::Weights } else { Holds::Other })
    }

    /// The name of a single-file checkpoint's marker, which lies beside the file.
    pub(crate) fn sibling(&self, candidate: &Candidate) -> Option<String> {
        let marker = self.marker.as_ref().filter(|_| candidate.form == Form::File)?;
        let step = self.pattern.digits(&candidate.path).unwrap_or_default();
        Some(marker.text.replace(NAME, candidate.name()).replace(STEP, step))
    }

    pub(crate) fn judge(&self, evidence: &Evidence<'_>) -> Judged {
        let is_marker =
            |path: &str| self.marker.as_ref().is_some_and(|marker| marker.matches(path));
        let is_weights = |path: &str| self.holds(path).is_none_or(|holds| holds == Holds::Weights);
        let is_state = |path: &str| !is_marker(path) && !is_by_product(path);
        if let Some(name) = self.sibling(evidence.candidate) {
            let written = evidence.files.iter().map(|file| file.modified).max().flatten();
            if evidence.siblings.is_some()
                && evidence.sibling(&name).is_none_or(|marker| marker.modified < written)
            {
                return torn(format!("it has no {name}"));
            }
        } else if let Some(Pattern { text, .. }) = &self.marker {
            let markers = evidence.files.iter().filter(|file| is_marker(&file.path));
            let Some(marker) = markers.max_by_key(|file| file.modified) else {
                return torn(format!("it has no {text}"));
            };
            evidence.need_before(marker, is_state)?;
            if marker.path.ends_with(".json") {
                evidence.json::<serde::de::IgnoredAny>(marker)?;
            }
        }
        if !evidence.files.iter().any(|file| file.size > 0 && is_weights(&file.path)) {
            return torn("it has no weights");
        }
        let saved = evidence.need_intact()?;
        let path = &evidence.candidate.path;
        let step = self.pattern.digits(path).and_then(|digits| digits.parse().ok());
        Ok(Facts {
            layout: self.name.clone().unwrap_or_else(|| self.pattern.text.clone()),
            certainty: if self.marker.is_some() { Certainty::Proven } else { Certainty::Unmarked },
            step: step.or(step_in(name_of(path))).or(saved.iter().find_map(|saved| saved.step)),
            resumable: self.weights.is_none()
                || evidence.has(|path| is_state(path) && !is_weights(path)),
            pointers: Vec::from_iter(self.sibling(evidence.candidate).map(|name| crate::Pointer {
                target:
                    evidence.sibling(&name).map(|marker| marker.text.clone()).unwrap_or_default(),
                name,
                is_link: false,
            })),
            ..Facts::default()
        })
    }
}
