//! The name for each item, and whether it is still to be stored.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use tender_audit::{FileGroup, SETTLED, What};
use tender_layouts::{Candidate, Condition, Form};
use tender_pool::{Kind, Name, Version, show_path};

use crate::{Adopted, Adoption};

pub struct Planned<'a> {
    pub item: &'a FileGroup,
    pub kind: Kind,
    pub verdict: AdoptChoice,
}

pub enum AdoptChoice {
    Store(Name),
    /// The item is already stored, as this ref.
    Stored(String),
    /// The item is skipped, for a reason that is not an error.
    Skip(String),
    Refuse(String),
}

/// What the versions of one name share: their kind, and a lineage in a folder or else a path.
type NameKey = (&'static str, Vec<u8>, String);

struct Names<'a> {
    prefix: Option<&'a Name>,
    known: HashMap<NameKey, Name>,
    taken: BTreeSet<Name>,
}

impl<'a> Adoption<'a> {
    /// Plans the items that `is_chosen` accepts, in the order to store them.
    pub fn plan(
        &self,
        prefix: Option<&Name>,
        is_chosen: &dyn Fn(&[u8]) -> bool,
    ) -> Result<Vec<Planned<'a>>> {
        let (tree, adopted) = (&self.survey.tree, self.adopted());
        let mut holders = vec![
            None;
            self.survey
                .items
                .iter()
                .filter_map(|item| item.files.last())
                .max()
                .map_or(0, |last| *last as usize + 1)
        ];
        for (at, one) in (0u32..).zip(&adopted) {
            self.files_of(one)?
                .into_iter()
                .filter(|(_, is_same)| *is_same)
                .for_each(|(id, _)| holders[id as usize] = Some(at));
        }
        let known = HashMap::from_iter(
            adopted.iter().map(|one| (key_of_version(one), one.version.name.clone())),
        );
        let mut names = Names { prefix, taken: known.values().cloned().collect(), known };
        let chosen = |item: &'a FileGroup| {
            let path = item.path_in_source(tree);
            Some((item, kind_of(item)?))
                .filter(|_| is_chosen(path.strip_suffix(b"/").unwrap_or(&path)))
        };
        let items = Vec::from_iter(self.survey.items.iter().filter_map(chosen));
        let held_as = |item: &FileGroup| {
            let holder = |id: &u32| holders[*id as usize];
            item.files
                .iter()
                .all(|id| holder(id).is_some())
                .then(|| item.files.iter().filter_map(holder).max())
                .flatten()
        };
        // A run's own name goes to its main lineage, and its output's name to nothing else.
        let mut order = Vec::from_iter(items.chunk_by(|a, b| a.0.is_related_to(b.0)));
        order.sort_by_cached_key(|lineage| {
            let resumable = lineage.iter().filter(|(item, _)| {
                item.is_adopted() && item.checkpoint().is_some_and(|own| own.facts.resumable)
            });
            let newest = lineage.iter().map(|(item, _)| tree.newest(&item.files)).max();
            std::cmp::Reverse((
                lineage[0].1 == Kind::Artifact,
                lineage[0].1 == Kind::Checkpoint,
                resumable.count(),
                lineage.len(),
                newest,
            ))
        });
        let mut refusals = HashMap::new();
        for &(item, kind) in order.iter().filter_map(|lineage| {
            lineage.iter().find(|(item, _)| item.is_adopted() && held_as(item).is_none())
        }) {
            if let Err(error) = self.name(&mut names, item, kind) {
                refusals.insert(self.key_of(item, kind), error.to_string());
            }
        }
        let damaged = self.pool.marked_damaged(&self.pool.state())?;
        let verdict = |item: &FileGroup, kind| {
            let key = self.key_of(item, kind);
            if let Some(at) = held_as(item) {
                let version = &adopted[at as usize].version;
                if damaged.contains(&version.id()) {
                    return AdoptChoice::Refuse(format!(
                        "it is stored as {version}, which is damaged; a `tender put` of it, under any name, heals that"
                    ));
                }
                return AdoptChoice::Stored(version.to_string());
            }
            match (
                item.files.iter().find_map(|&id| self.survey.out_of_reach(id)),
                item.checkpoint().map(|own| &own.condition),
            ) {
                (Some(reason), _) => AdoptChoice::Skip(reason.into()),
                (_, Some(Condition::Torn(reason))) => {
                    AdoptChoice::Skip(format!("it is torn: {reason}"))
                }
                (_, Some(Condition::Unknown(reason))) => {
                    AdoptChoice::Skip(format!("it may not be whole: {reason}"))
                }
                _ => match names.known.get(&key) {
                    Some(name) => self
                        .successor_in(name, item)
                        .map_or(AdoptChoice::Store(name.clone()), AdoptChoice::Skip),
                    None => AdoptChoice::Refuse(refusals.get(&key).cloned().unwrap_or_default()),
                },
            }
        };
        Ok(items
            .iter()
            .map(|&(item, kind)| Planned { item, kind, verdict: verdict(item, kind) })
            .collect())
    }

    /// A warning, if the run was restarted at a lower step. Its highest step would then pass for
    /// its newest.
    fn restart_in(&self, lineage: &[(&FileGroup, Kind)]) -> Option<String> {
        let tree = &self.survey.tree;
        let whole = || lineage.iter().map(|(item, _)| *item).filter(|item| item.is_adopted());
        let (highest, latest) =
            (whole().next_back()?, whole().max_by_key(|item| tree.newest(&item.files))?);
        let later = i64::from(tree.newest(&latest.files)) - i64::from(tree.newest(&highest.files));
        let [latest, highest] = [latest, highest].map(|item| show_path(&item.path(tree)));
        (later > SETTLED.as_secs()).then(|| format!(
            "{latest} was written after {highest}, which is stored as the newest; if the run was started again, resume it with `tender run --from`"
        ))
    }

    /// What the user should know before relying on the plan's order.
    pub fn doubts(&self, plan: &[Planned<'_>]) -> Vec<String> {
        let stored = plan.iter().filter(|planned| matches!(planned.verdict, AdoptChoice::Store(_)));
        let items = Vec::from_iter(stored.map(|planned| (planned.item, planned.kind)));
        items
            .chunk_by(|a, b| a.0.is_related_to(b.0))
            .filter_map(|lineage| self.restart_in(lineage))
            .collect()
    }

    /// Why a checkpoint is not stored, if its name has a later one. A checkpoint that was pruned,
    /// or edited since, must not come back as the newest.
    fn successor_in(&self, name: &Name, item: &FileGroup) -> Option<String> {
        let (state, step) = (self.pool.state(), item.checkpoint()?.facts.step);
        let newest = state.names.get(name)?.live().next_back()?;
        let url = self.url_of(item);
        let is_known = |version: &Arc<Version>| version.source.as_ref() == Some(&url);
        let is_later = newest.step > step
            && (newest.time.as_second() + SETTLED.as_secs()
                >= self.survey.tree.newest(&item.files).into()
                || state.names.get(name)?.live().any(is_known));
        is_later.then(|| format!("{newest} is later, and a name's checkpoints are in order"))
    }

    fn key_of(&self, item: &FileGroup, kind: Kind) -> NameKey {
        let folder = self.survey.tree.folder_path(item.folder);
        match item.checkpoint() {
            Some(own) => lineage_key(folder, &own.candidate(), &own.facts.layout),
            None => (kind.as_str(), item.path_in_source(&self.survey.tree), String::new()),
        }
    }

    fn name(&self, names: &mut Names<'_>, item: &FileGroup, kind: Kind) -> Result<()> {
        let (tree, key) = (&self.survey.tree, self.key_of(item, kind));
        if names.known.contains_key(&key) {
            return Ok(());
        }
        let is_runs = matches!(kind, Kind::Checkpoint | Kind::Artifact);
        let folder = item.run.filter(|_| is_runs).unwrap_or(item.folder);
        let file = item.name.as_deref().filter(|_| !is_runs).unwrap_or_default();
        let path = String::from_utf8_lossy(&[tree.folder_path(folder), file].concat()).into_owned();
        let path = if file.is_empty() {
            path.trim_end_matches('/')
        } else {
            path.rsplit_once("-*-of-").or(path.rsplit_once('.')).map_or(&path[..], |(stem, _)| stem)
        };
        let base: Name = match (names.prefix, path) {
            (Some(prefix), "") => prefix.clone(),
            (Some(prefix), path) => prefix.join(&as_name(path))?,
            (None, "") => as_name(&tree.folder_name(folder)).parse()?,
            (None, path) => as_name(path).parse()?,
        };
        let mut name = if kind == Kind::Artifact { base.join("output")? } else { base.clone() };
        for clash in 1.. {
            if !names.taken.contains(&name) {
                break;
            }
            name = match item.checkpoint() {
                Some(own) => base.join(&tender_checkpoints::series_label(&own.lineage, clash))?,
                None => format!("{base}-{}", clash + 1).parse()?,
            };
        }
        names.taken.insert(name.clone());
        if self.pool.state().names.get(&name).is_some_and(|history| history.live().next().is_some())
        {
            anyhow::bail!(
                "the pool already has a {name} from elsewhere; choose other names with --prefix"
            );
        }
        names.known.insert(key, name);
        Ok(())
    }
}

fn kind_of(item: &FileGroup) -> Option<Kind> {
    Some(match item.what {
        What::Checkpoint(_) => Kind::Checkpoint,
        What::Output | What::Artifacts => Kind::Artifact,
        What::Model => Kind::Model,
        What::Dataset => Kind::Dataset,
        What::Derived => Kind::Derived,
        _ => return None,
    })
}

fn key_of_version(Adopted { version, folder, name }: &Adopted) -> NameKey {
    match &version.checkpoint {
        Some(record) => {
            lineage_key(folder, &tender_checkpoints::candidate_of(record), &record.layout)
        }
        None => (version.kind.as_str(), [&folder[..], name].concat(), String::new()),
    }
}

/// The key of a checkpoint's lineage. `root` is the folder that its files' paths start from.
fn lineage_key(root: &[u8], candidate: &Candidate, layout: &str) -> NameKey {
    let above = root[..root.len().saturating_sub(1)]
        .iter()
        .rposition(|byte| *byte == b'/')
        .map_or(0, |slash| slash + 1);
    let parent = if candidate.form == Form::Folder { &root[..above] } else { root };
    (Kind::Checkpoint.as_str(), parent.into(), candidate.lineage(layout))
}

/// A path as a name, with `_` for what a name cannot hold.
fn as_name(path: &str) -> String {
    let part = |part: &str| match part.trim() {
        "" | "." | ".." => "_".into(),
        part => part.replace(|c: char| c.is_control() || "@:".contains(c), "_"),
    };
    Vec::from_iter(path.split('/').map(part)).join("/")
}
