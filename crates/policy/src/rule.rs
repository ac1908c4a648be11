//! A `[[rule]]` in the settings: which versions it is for, and what it asks of them.

use std::path::Path;

use jiff::SignedDuration;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::quantity::show_duration;
use crate::typed::{duration, list, parsed};
use crate::{Invalid, Keep, Pattern, did_you_mean};

const KINDS: [&str; 5] = ["dataset", "derived", "checkpoint", "model", "artifact"];

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[rule]] table")]
pub struct Rule {
    #[serde(deserialize_with = "list")]
    name: Vec<Pattern>,
    #[serde(deserialize_with = "list")]
    kind: Vec<KindName>,
    #[serde(deserialize_with = "keep")]
    pub keep: Option<Keep>,
    #[serde(deserialize_with = "keep_optimizer")]
    pub keep_optimizer: Option<Keep>,
    /// Keeps the best of all the versions that the rule matches, whatever their run.
    #[serde(deserialize_with = "keep_across")]
    pub keep_across: Option<Keep>,
    /// How long `best` keeps a version that an evaluator has yet to score.
    #[serde(deserialize_with = "duration")]
    pub wait_for_scores: Option<SignedDuration>,
    #[serde(rename = "move", deserialize_with = "list")]
    pub moves: Vec<Move>,
    #[serde(deserialize_with = "list")]
    pub expire: Vec<Expire>,
}

/// A move to another tier, which is due once all of its conditions hold.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as { to = "cool", after = "30d" }"#)]
pub struct Move {
    pub to: Spanned<String>,
    #[serde(default, deserialize_with = "duration")]
    pub after: Option<SignedDuration>,
    #[serde(default, deserialize_with = "duration")]
    pub unread_for: Option<SignedDuration>,
    #[serde(default)]
    pub finished: bool,
}

/// What a move needs to know of a version.
#[derive(Debug, Clone, Copy)]
pub struct MoveFacts {
    pub age: SignedDuration,
    pub unread_for: SignedDuration,
    /// Whether a run made the version, and that run has succeeded.
    pub is_finished: bool,
}

/// Files in a run's output that go when they are old.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as { paths = "eval", after = "14d" }"#)]
pub struct Expire {
    #[serde(deserialize_with = "list")]
    paths: Vec<Pattern>,
    #[serde(deserialize_with = "duration")]
    pub after: SignedDuration,
}

impl Rule {
    pub fn matches_name(&self, name: &str) -> bool {
        self.name.is_empty() || Pattern::any_matches(&self.name, name.as_ref())
    }

    pub fn matches_kind(&self, kind: &str) -> bool {
        self.kind.is_empty() || self.kind.iter().any(|own| own.0 == kind)
    }

    /// What is wrong with this rule, taken by itself.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        let prunes = self.keep.is_some() || self.keep_across.is_some();
        let has_keep = prunes || self.keep_optimizer.is_some() || self.wait_for_scores.is_some();
        Some(if !has_keep && self.moves.is_empty() && self.expire.is_empty() {
            "this rule asks for nothing; give it keep, keep_across, keep_optimizer, move or expire"
        } else if prunes && self.name.is_empty() && self.kind.is_empty() {
            r#"this rule would prune datasets and models too; add kind = "checkpoint", or a name"#
        } else if self.keep_across.is_some() && self.name.is_empty() {
            r#"keep_across would rank every run in the pool together; add the sweep's name, such as name = "sweep/*""#
        } else if self.keep_optimizer.is_some() && !self.matches_kind("checkpoint") {
            r#"only checkpoints have optimizer state; write kind = "checkpoint", or remove keep_optimizer"#
        } else if !self.expire.is_empty() && !self.matches_kind("artifact") {
            "expire is for a run's output, whose kind is artifact; put it in a rule of its own, with no kind"
        } else {
            return None;
        })
    }
}

impl Move {
    pub fn is_due(&self, standing: MoveFacts) -> bool {
        let has_passed = |least: Option<SignedDuration>, time| {
            least.is_none_or(|least| least.is_zero() || time >= least)
        };
        has_passed(self.after, standing.age)
            && has_passed(self.unread_for, standing.unread_for)
            && (standing.is_finished || !self.finished)
    }

    /// The move's conditions, in words. Empty if it has none.
    pub fn conditions(&self) -> String {
        let parts = [
            self.finished.then(|| "finished".into()),
            self.after.map(|age| format!("after {}", show_duration(age))),
            self.unread_for.map(|time| format!("unread for {}", show_duration(time))),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }
}

impl Expire {
    pub fn matches(&self, path: &Path) -> bool {
        Pattern::any_matches(&self.paths, path)
    }

    pub fn describe(&self) -> String {
        let paths = Vec::from_iter(self.paths.iter().map(Pattern::to_string));
        format!("{} after {}", paths.join(" "), show_duration(self.after))
    }
}

#[derive(Debug, Clone, PartialEq)]
struct KindName(&'static str);

impl<'de> Deserialize<'de> for KindName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parsed(deserializer, |text| {
            let known = KINDS.into_iter().find(|kind| kind.eq_ignore_ascii_case(text.trim()));
            known.map(Self).ok_or_else(|| {
                let (kinds, hint) = (KINDS.join(", "), did_you_mean(text, KINDS));
                Invalid(format!("{text:?} is not a kind; write one of {kinds}{hint}"))
            })
        })
    }
}

fn keep<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Keep>, D::Error> {
    parsed(deserializer, Keep::of_versions)
}

fn keep_optimizer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Keep>, D::Error> {
    parsed(deserializer, str::parse::<Keep>)
}

fn keep_across<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Keep>, D::Error> {
    parsed(deserializer, |text| text.parse::<Keep>()?.across_runs())
}
