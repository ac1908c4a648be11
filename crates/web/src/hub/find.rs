//! Which version a repository and a revision mean.

use std::sync::Arc;

use tender_codec::Hash;
use tender_pool::{Name, Ref, State, Version};
use tender_storage::HubUrl;

use crate::gate::ReadScope;

pub(super) enum Repository<'a> {
    Named(&'a Name),
    /// The versions that were put from this Hub repository, oldest first.
    Pulled(Vec<&'a Arc<Version>>),
    /// A repository with one version, whatever revision is asked for.
    Pinned(&'a Arc<Version>),
    /// A repository that stands for the names below this one.
    Prefix(Name),
}

impl<'a> Repository<'a> {
    /// Finds a repository by its id. What lies outside the scope is as if it were not stored.
    pub(super) fn find(state: &'a State, scope: &ReadScope, id: &str) -> Option<Self> {
        let live = || {
            let all =
                state.held().filter(|held| held.trashed_in.is_none()).map(|held| &held.version);
            all.filter(|version| scope.has(&version.name))
        };
        let pulled = || {
            let is_from_there = |url: HubUrl| url.repository.eq_ignore_ascii_case(id);
            let mut pulled = Vec::from_iter(
                live().filter(|version| source_of(version).is_some_and(is_from_there)),
            );
            pulled.sort_by_key(|version| version.time);
            (!pulled.is_empty()).then_some(Self::Pulled(pulled))
        };
        let pinned = || {
            let bases = std::collections::BTreeSet::from_iter(
                live().filter_map(|version| version.adapts.as_ref()),
            );
            let base =
                bases.into_iter().find(|base| base.hub_id() == id && scope.has(&base.name))?;
            Some(Self::Pinned(&state.find(&base.name, base.number)?.version))
        };
        let prefix = || {
            let above = |name: &'a Name| {
                name.as_str().match_indices('/').map(|(end, _)| &name.as_str()[..end])
            };
            let all =
                state.names.keys().flat_map(above).filter_map(|text| text.parse::<Name>().ok());
            let mut all = all.filter(|name| scope.has(name));
            all.find(|name| name.as_str() == id || name.short_hub_id().is_some_and(|own| own == id))
                .map(Self::Prefix)
        };
        let named = state.name_of_hub_id(id).filter(|name| scope.has(name));
        named.map(Self::Named).or_else(pulled).or_else(pinned).or_else(prefix)
    }

    pub(super) fn pick(&self, state: &State, revision: &str) -> Option<Arc<Version>> {
        let resolve = |text: String| state.resolve(&text.parse::<Ref>().ok()?).ok();
        let by_commit = |version: &&Arc<Version>| commit_of(state, version) == revision;
        let within = |name: &Name| {
            state
                .names_within(name)
                .flat_map(|(_, history)| history.live())
                .find(by_commit)
                .cloned()
        };
        let is_main = revision == "main";
        match self {
            Self::Named(name) => resolve(format!("{name}@{revision}"))
                .or_else(|| if is_main { resolve(name.to_string()) } else { within(name) }),
            Self::Pulled(versions) => resolve(format!("{}@{revision}", versions.last()?.name))
                .or_else(|| {
                    versions.iter().copied().rfind(|version| is_main || by_commit(version)).cloned()
                }),
            Self::Pinned(version) => Some(Arc::clone(version)),
            Self::Prefix(name) => resolve(format!("{name}/@{revision}")).or_else(|| within(name)),
        }
    }
}

pub(super) fn source_of(version: &Version) -> Option<HubUrl> {
    HubUrl::parse(version.source.as_ref().filter(|_| version.origin.is_none())?)?.ok()
}

/// A version's commit id, of forty hexadecimal digits. A version that was put from the Hub keeps
/// its own, so that a pinned revision still works.
pub(super) fn commit_of(state: &State, version: &Version) -> String {
    let own = || {
        format!("{:.40}", Hash::of_parts(&[state.pool.as_bytes(), version.to_string().as_bytes()]))
    };
    source_of(version).and_then(|url| url.revision).unwrap_or_else(own)
}
