//! Moving versions and runs to the trash, and bringing them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tender_pool::{Error, Held, History, Name, Pool, Ref, Selector, State, Version};

use crate::{Client, Usage, typed};

pub struct Remove {
    /// What to remove: refs; with `all`, also names and prefixes ending in `/`; with `run`, only
    /// runs.
    pub references: Vec<String>,
    pub all: bool,
    pub run: bool,
    /// Skip the trash.
    pub now: bool,
    pub dry_run: bool,
}

pub struct Removed {
    /// The removed versions, as they were named before.
    pub versions: Vec<Arc<Version>>,
    pub runs: Vec<Name>,
    /// For each version that has any, the versions that stay and the runs that were made from it.
    pub descendants: BTreeMap<String, Vec<String>>,
}

impl Remove {
    /// Removes the versions or runs. `open` is called once the arguments are known to make sense.
    pub fn execute(&self, client: &Client, open: impl FnOnce() -> Result<Pool>) -> Result<Removed> {
        let (starts, texts): (Vec<_>, Vec<_>) =
            self.references.iter().map(|text| text.trim()).partition(|text| text.ends_with('/'));
        let references = texts.into_iter().map(typed).collect::<Result<Vec<Ref>, _>>()?;
        let (bare, exact): (Vec<_>, Vec<_>) =
            references.iter().partition(|own| own.selector == Selector::Newest);
        if let Some(version) = exact.first().filter(|_| self.run) {
            return Err(Usage(format!(
                "{version} is a version, and --run takes a run; write {}",
                version.name
            ))
            .into());
        }
        let first = bare.iter().map(|bare| bare.name.as_str()).chain(starts.iter().copied()).next();
        if let Some(bare) = first.filter(|_| !self.all && !self.run) {
            let name = if bare.ends_with('/') { "NAME" } else { bare };
            let advice = format!("write {name}@NUMBER, or add --all to remove every version");
            return Err(Usage(format!("{bare} is a name, not one version; {advice}")).into());
        }
        let pool = open()?;
        let before = pool.state();
        let (runs, mut versions) = if self.run {
            let runs = runs_of(&before, &references, &starts)?;
            let versions =
                runs.iter().flat_map(|run| within(&before, run)).flat_map(|own| self.all_of(own));
            (runs.clone(), versions.collect())
        } else {
            (Vec::new(), self.select(&before, &references, &starts)?)
        };
        let mut gone = BTreeSet::new();
        versions.retain(|version| gone.insert(version.id()));
        if !self.dry_run {
            self.carry_out(&pool, &runs, &versions)?;
        }
        let made = before.made_from(&Vec::from_iter(versions.iter().map(|version| &**version)));
        let mut descendants = BTreeMap::new();
        for (version, (children, readers)) in versions.iter().zip(made) {
            let tags = before.tags_of(version).join(", ");
            if !tags.is_empty() {
                pool.warn(&format!("{version} is tagged {tags}"));
            }
            let children = children
                .into_iter()
                .map(|held| &held.version)
                .filter(|own| !gone.contains(&own.id()));
            if let Some(adapter) =
                children.clone().rfind(|child| child.adapts == Some(version.id()))
            {
                pool.warn(&format!(
                    "{version} is the base model of {adapter}, which is of no use without it"
                ));
            }
            let readers =
                readers.into_iter().filter(|reader| !runs.iter().any(|run| reader.is_within(run)));
            let all = Vec::from_iter(
                readers.map(ToString::to_string).chain(children.map(ToString::to_string)),
            );
            if !all.is_empty() {
                descendants.insert(version.to_string(), all);
            }
        }
        for Ref { name, .. } in bare.into_iter().filter(|_| !self.run) {
            let mut left = within(&before, name).flat_map(History::live);
            if left.any(|version| !gone.contains(&version.id())) {
                let whole = before
                    .runs
                    .contains_key(name)
                    .then(|| format!(", and `tender rm {name} --run` the whole run"));
                (client.voice.note)(&format!(
                    "the names below {name} stay; `tender rm {name}/ --all` removes those{}",
                    whole.unwrap_or_default()
                ));
            }
        }
        Ok(Removed { versions, runs, descendants })
    }

    fn carry_out(&self, pool: &Pool, runs: &[Name], versions: &[Arc<Version>]) -> Result<()> {
        for run in runs {
            let removed = pool.rename(|state| state.removal(run))?.to;
            if self.now {
                let state = pool.state();
                pool.remove(
                    &Vec::from_iter(within(&state, &removed).flat_map(|own| self.all_of(own))),
                    true,
                )?;
            }
        }
        Ok(pool.remove(if runs.is_empty() { versions } else { &[] }, self.now)?)
    }

    fn all_of(&self, history: &History) -> Vec<Arc<Version>> {
        let held =
            history.in_order().into_iter().filter(|held| self.now || held.trashed_in.is_none());
        held.map(|held| held.version.clone()).collect()
    }

    fn select(
        &self,
        state: &State,
        references: &[Ref],
        starts: &[&str],
    ) -> Result<Vec<Arc<Version>>> {
        let mut versions = Vec::new();
        for reference in references {
            if reference.selector == Selector::Newest {
                versions.extend(self.all_of(state.history(&reference.name)?));
            } else {
                let trashed =
                    |error| state.resolve_trashed(reference).ok().filter(|_| self.now).ok_or(error);
                versions.push(state.resolve(reference).or_else(trashed)?);
            }
        }
        for start in starts {
            let below = Vec::from_iter(
                state.names_under(start).filter(|(_, own)| !own.versions.is_empty()),
            );
            ensure!(
                !below.is_empty(),
                Error::Missing(format!("no name starts with {start}; `tender ls` lists the names"))
            );
            versions.extend(below.into_iter().flat_map(|(_, history)| self.all_of(history)));
        }
        Ok(versions)
    }

    pub fn json(&self, Removed { versions, runs, descendants }: &Removed) -> Value {
        json!({
            "removed": Vec::from_iter(versions.iter().map(ToString::to_string)),
            "runs": runs,
            "descendants": descendants,
            "in_trash": !self.now,
            "dry_run": self.dry_run,
        })
    }
}

fn within<'a>(state: &'a State, name: &'a Name) -> impl Iterator<Item = &'a History> {
    state.names_within(name).map(|(_, history)| history)
}

/// The runs to remove, all checked before any is removed. A run below another's name must be named
/// too.
fn runs_of(state: &State, references: &[Ref], starts: &[&str]) -> Result<Vec<Name>> {
    let present = || state.runs.iter().filter(|(_, run)| !run.is_removed).map(|(name, _)| name);
    let mut runs = BTreeSet::new();
    for text in references.iter().map(|own| own.name.as_str()).chain(starts.iter().copied()) {
        let is_meant = |run: &&Name| {
            run.as_str() == text.trim_end_matches('/')
                || text.ends_with('/') && run.as_str().starts_with(text)
        };
        ensure!(
            present().any(|run| is_meant(&run)),
            Error::Missing(format!("there is no run named {text}; `tender status` lists the runs"))
        );
        runs.extend(present().filter(is_meant));
    }
    let outermost =
        runs.iter().filter(|run| !runs.iter().any(|other| other != *run && run.is_within(other)));
    let outermost = Vec::from_iter(outermost.map(|run| Name::clone(run)));
    for run in &outermost {
        if let Some(inner) = present().find(|inner| inner.is_within(run) && !runs.contains(inner)) {
            anyhow::bail!(
                "the run {inner} lies below {run}; rename it first, or write {run}/ to remove both"
            );
        }
        state.removal(run)?;
    }
    Ok(outermost)
}

/// Brings versions back from the trash. `text` is a ref, or a prefix ending in `/`. A prefix also
/// brings back runs that were removed whole, and leaves what rules have pruned unless the trash has
/// nothing else below it.
pub fn undelete(client: &Client, pool: &Pool, text: &str) -> Result<Vec<Arc<Version>>> {
    let Some(name) = text.trim().strip_suffix('/') else {
        let state = pool.state();
        let version = state.resolve_trashed(&typed(text)?)?;
        pool.undelete(std::slice::from_ref(&version))?;
        if let Some(rule) =
            state.find(&version.name, version.number).and_then(|held| held.pruned_by.as_ref())
        {
            (client.voice.note)(&format!(
                "a rule pruned it ({rule}), and will again unless you `tender tag` it"
            ));
        }
        return Ok(vec![version]);
    };
    let (name, state) = (typed::<Name>(name)?, pool.state());
    let removed = state.runs.keys().filter_map(|run| Some((run, state.removal_of(run)?)));
    let mut restored = Vec::new();
    for (run, (old, entry)) in removed.filter(|(_, (old, _))| old.is_within(&name)) {
        if state.is_taken(&old) {
            pool.warn(&format!("{old} is in use again, so its removed run stays in the trash; `tender rename {run} NAME` and `tender undelete NAME/` bring that back"));
        } else {
            pool.rename(|state| state.renaming(run, &old))?;
            restored.push((old, entry));
        }
    }
    let state = pool.state();
    let names = state.names_within(&name).filter(|(own, _)| !state.is_of_removed_run(own));
    // What was in the trash before its run was removed stays there.
    let is_wanted = |held: &&Held| {
        let removal = restored.iter().find(|(run, _)| held.version.name.is_within(run));
        held.trashed_in.is_some_and(|trashed| removal.is_none_or(|(_, entry)| trashed >= *entry))
    };
    let trashed = names.flat_map(|(_, history)| history.in_order()).filter(is_wanted);
    let (pruned, removed): (Vec<_>, Vec<_>) = trashed.partition(|held| held.pruned_by.is_some());
    // With nothing else in the trash, it is the pruned versions that are wanted.
    let is_for_pruned = removed.is_empty();
    let versions = Vec::from_iter(
        (if is_for_pruned { &pruned } else { &removed }).iter().map(|held| held.version.clone()),
    );
    ensure!(!versions.is_empty(), Error::Missing(format!("nothing below {name}/ is in the trash")));
    pool.undelete(&versions)?;
    if is_for_pruned {
        (client.voice.note)(
            "rules pruned these, and will again unless you change them or `tender tag` the versions",
        );
    } else if !pruned.is_empty() {
        (client.voice.note)(
            "what rules have pruned is still in the trash; the same command again brings that back too",
        );
    }
    Ok(versions)
}
