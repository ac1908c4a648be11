//! The address of a Hub repository: `hf://ORG/REPO@REVISION`.

use std::fmt;

use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubUrl {
    pub is_dataset: bool,
    /// `ORG/REPO`, or just `REPO` for the oldest repositories.
    pub repository: String,
    pub revision: Option<String>,
}

impl HubUrl {
    /// Parses an `hf://` URL. `None` for text with another scheme, or none.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let (_, rest) = text
            .trim()
            .split_once("://")
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("hf"))?;
        let (path, revision) =
            rest.split_once('@').map_or((rest, None), |(path, at)| (path, Some(at)));
        let mut parts = Vec::from_iter(path.trim_end_matches('/').split('/'));
        let is_dataset = parts.len() > 1 && parts[0] == "datasets";
        parts.drain(..usize::from(is_dataset || parts.len() > 2 && parts[0] == "models"));
        let is_word = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if parts.len() > 2
            || !parts.iter().all(is_word)
            || matches!(revision, Some("" | "." | ".."))
        {
            let cause =
                "write hf://ORG/REPO or hf://datasets/ORG/REPO, and @REVISION if you want one";
            return Some(Err(Error::new(ErrorKind::Invalid, format_args!("'{text}'"), cause)));
        }
        let revision = revision.map(|text| text.replace("%2F", "/"));
        Some(Ok(Self { is_dataset, repository: parts.join("/"), revision }))
    }

    pub(super) fn api(&self) -> impl Iterator<Item = &str> {
        let kind = if self.is_dataset { "datasets" } else { "models" };
        ["api", kind].into_iter().chain(self.repository.split('/'))
    }

    pub(super) fn page(&self) -> impl Iterator<Item = &str> {
        self.is_dataset.then_some("datasets").into_iter().chain(self.repository.split('/'))
    }
}

impl fmt::Display for HubUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", Vec::from_iter(self.page()).join("/"))?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_repository() {
        let shown = |text| HubUrl::parse(text).map(|url| url.map(|url| url.to_string()).ok());
        for text in ["hf://org/repo", " HF://org/repo/\r\n", "hf://models/org/repo"] {
            assert_eq!(shown(text), Some(Some("hf://org/repo".into())));
        }
        for text in ["hf://gpt2", "hf://datasets/org/repo@refs/pr/1"] {
            assert_eq!(shown(text), Some(Some(text.into())));
        }
        for text in ["hf://", "hf://org/repo/file", "hf://org/..", "hf://org/repo@"] {
            assert_eq!(shown(text), Some(None), "{text}");
        }
        assert_eq!(shown("s3://org/repo"), None);
    }
}
