//! What a Hub client can call a name. It takes only `OWNER/REPO`, in few characters.

use tender_codec::Hash;

use crate::{Name, State, VersionId};

/// The owner in the Hub id of a name that has none.
const OWNER: &str = "tender";
const ID_BYTES_MAX: usize = 96;

fn is_valid(part: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    part.starts_with(is_word)
        && part.ends_with(is_word)
        && part.chars().all(|c| is_word(c) || "-.".contains(c))
        && !(part.contains("--") || part.contains("..") || part.ends_with(".git"))
}

/// An id made of a readable part of the text, and a hash that tells it from others.
fn hashed(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let words = Vec::from_iter(words).join("_");
    format!("{OWNER}/{words:.60}_{:.12}", Hash::of(text.as_bytes()))
}

impl VersionId {
    /// The id of a Hub repository that has only this version.
    pub fn hub_id(&self) -> String {
        hashed(&self.to_string())
    }
}

impl Name {
    /// The name's short Hub id: `fineweb` is `tender/fineweb`, and `sweep/a/output` is
    /// `sweep/a.output`.
    pub fn short_hub_id(&self) -> Option<String> {
        let (owner, rest) = self.as_str().split_once('/').unwrap_or((OWNER, self.as_str()));
        let id = format!("{owner}/{}", rest.replace('/', "."));
        (id.len() <= ID_BYTES_MAX && id.split('/').all(is_valid)).then_some(id)
    }

    /// The name's long Hub id, which no other name has.
    pub fn long_hub_id(&self) -> String {
        hashed(self.as_str())
    }
}

impl State {
    /// The name that is spelled as `id`, or else the only name with that Hub id.
    pub fn name_of_hub_id(&self, id: &str) -> Option<&Name> {
        let names = self.names.iter().filter(|(_, history)| !history.versions.is_empty());
        let names = || names.clone().map(|(name, _)| name).chain(self.runs.keys());
        let only_short = || {
            let mut short = names().filter(|name| name.short_hub_id().is_some_and(|own| own == id));
            short.next().filter(|first| short.all(|other| other == *first))
        };
        (names().find(|name| name.as_str() == id))
            .or_else(only_short)
            .or_else(|| names().find(|name| name.long_hub_id() == id))
    }

    pub fn hub_id(&self, name: &Name) -> String {
        let short = name.short_hub_id().filter(|id| self.name_of_hub_id(id) == Some(name));
        short.unwrap_or_else(|| name.long_hub_id())
    }
}
