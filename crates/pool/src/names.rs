//! Names, tags and refs, as users type them.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tender_policy::Goal;

use crate::{Error, Result, VersionId};

const NAME_BYTES_MAX: usize = 255;

/// What versions are kept under: parts joined by `/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name `NAME/PART`, below this one.
    pub fn join(&self, part: &str) -> Result<Self> {
        format!("{self}/{part}").parse()
    }

    /// Whether this is `other`, or a name below it.
    pub fn is_within(&self, other: &Self) -> bool {
        self.0.strip_prefix(&other.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let fault = if text.len() > NAME_BYTES_MAX {
            return Err(Error::Refused(format!(
                "a name can have {NAME_BYTES_MAX} bytes, and this has {}",
                text.len()
            )));
        } else if text.contains(['@', ':']) || text.contains(char::is_control) {
            "it cannot hold '@', ':' or control characters"
        } else if text.split('/').any(|part| matches!(part, "" | "." | "..")) {
            "no part of it can be empty, '.' or '..'"
        } else {
            return Ok(Self(text.into()));
        };
        Err(Error::Refused(format!("{text:?} is not a name: {fault}")))
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

pub fn check_tag(tag: &str) -> Result<()> {
    let allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    if tag.starts_with(char::is_alphabetic)
        && tag.chars().all(allowed)
        && tag.len() <= NAME_BYTES_MAX
    {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{tag:?} is not a tag: a tag starts with a letter, then has letters, digits, '-', '_' or '.'"
    )))
}

/// A ref, which picks a version: `NAME`, `NAME@3`, `NAME@step=500`, `NAME@TAG`, `NAME@best=METRIC`
/// or `PREFIX/@best=METRIC`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ref {
    pub name: Name,
    pub selector: Selector,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Selector {
    Newest,
    Number(u64),
    /// The newest version with this step.
    Step(u64),
    Tag(String),
    Best(Goal),
    /// The best version under all the names below the ref's.
    BestBelow(Goal),
}

impl Ref {
    /// Splits `REF:REST` at the first colon that is not part of a `:min` or `:max`.
    pub fn split(text: &str) -> Option<(&str, &str)> {
        let (reference, rest) = text.split_once(':')?;
        let word = rest.split(':').next()?;
        if !reference.contains("@best=") || !["min", "max"].contains(&&*word.to_lowercase()) {
            return Some((reference, rest));
        }
        Some((&text[..reference.len() + 1 + word.len()], rest.split_once(':')?.1))
    }
}

impl From<&VersionId> for Ref {
    fn from(id: &VersionId) -> Self {
        Self { name: id.name.clone(), selector: Selector::Number(id.number) }
    }
}

impl FromStr for Ref {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let start =
            text.trim().split('@').next().filter(|start| start.ends_with('/') && start.len() > 1);
        if let Some(start) = start.filter(|_| !text.contains("/@best=") && !text.contains("://")) {
            return Err(Error::Refused(format!(
                "{start} stands for many names; write one of them, or {start}@best=METRIC"
            )));
        }
        let Some((name, rest)) = text.trim().split_once('@') else {
            return Ok(Self { name: text.parse()?, selector: Selector::Newest });
        };
        if let Some(goal) = rest.strip_prefix("best=") {
            let goal = goal.parse().map_err(|cause| Error::Refused(format!("{text}: {cause}")))?;
            return Ok(match name.strip_suffix('/') {
                Some(name) => Self { name: name.parse()?, selector: Selector::BestBelow(goal) },
                None => Self { name: name.parse()?, selector: Selector::Best(goal) },
            });
        }
        let selector = match rest.strip_prefix("step=") {
            Some(step) => step.parse().ok().map(Selector::Step),
            None if check_tag(rest).is_ok() => Some(Selector::Tag(rest.into())),
            None => rest.parse().ok().map(Selector::Number),
        };
        let refused = || {
            Error::Refused(format!(
                "{text:?} is not a ref: write NAME, NAME@3, NAME@step=500, NAME@TAG or NAME@best=METRIC"
            ))
        };
        Ok(Self { name: name.parse()?, selector: selector.ok_or_else(refused)? })
    }
}

impl fmt::Display for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match &self.selector {
            Selector::Newest => write!(f, "{name}"),
            Selector::Number(number) => write!(f, "{name}@{number}"),
            Selector::Step(step) => write!(f, "{name}@step={step}"),
            Selector::Tag(tag) => write!(f, "{name}@{tag}"),
            Selector::Best(goal) => write!(f, "{name}@best={goal}"),
            Selector::BestBelow(goal) => write!(f, "{name}/@best={goal}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_ref_reads_back_as_written() {
        for text in [
            "a",
            "team/模型 v2",
            "a@3",
            "a@step=500",
            "a@best",
            "a@step",
            "a@best=val/f1:max",
            "s/@best=x:min",
        ] {
            assert_eq!(text.parse::<Ref>().unwrap().to_string(), text);
        }
        assert_eq!("a@step".parse::<Ref>().unwrap().selector, Selector::Tag("step".into()));
    }

    #[test]
    fn a_direction_belongs_to_the_ref_and_not_to_the_path_after_it() {
        for (text, parts) in [
            ("a@3:min", Some(("a@3", "min"))),
            ("a@best=loss:x/y", Some(("a@best=loss", "x/y"))),
            ("a@best=f:max:x:y", Some(("a@best=f:max", "x:y"))),
            ("a@best=f:max", None),
        ] {
            assert_eq!(Ref::split(text), parts);
        }
    }

    #[test]
    fn malformed_refs_are_refused() {
        for text in [
            "",
            "/a",
            "a/",
            "a//b",
            "a/../b",
            "a@",
            "a@3x",
            "a@step=x",
            "a@b@c",
            "a/@3",
            "a@best=",
            "a@best=score",
            "a\nb",
            "s3://b",
            &"x".repeat(256),
        ] {
            assert!(text.parse::<Ref>().is_err(), "{text:?}");
        }
    }
}
