//! Giving a name, and everything below it, a new one.
//!
//! A ref never comes to mean other files. So the old name keeps its last number, and versions that
//! move to a name with a past are numbered on from that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::renaming::{Renamed, Renaming};
use super::{Held, History, Run, State};
use crate::{Error, Name, Op, Pool, Result, Version, VersionId};

/// What is put after the name of a run that is removed whole, before a number.
const REMOVED: &str = "~removed-";

/// Whether a name is part of a removed run, which `start` stood for: its name, and a `/`.
pub fn was_removed_as(name: &str, start: &str) -> bool {
    let rest = start.strip_suffix('/').and_then(|run| name.strip_prefix(run));
    rest.is_some_and(|rest| rest.starts_with(REMOVED))
}

impl Renaming {
    /// The new name for `old`, or `None` if it is not renamed.
    pub fn name(&self, old: &Name) -> Option<Name> {
        let rest =
            old.as_str().strip_prefix(self.from.as_str()).filter(|_| old.is_within(&self.from))?;
        format!("{}{rest}", self.to).parse().ok()
    }

    pub fn number(&self, old: &Name, number: u64) -> u64 {
        number.saturating_add(self.shifts.get(old).copied().unwrap_or(0))
    }

    pub fn follow(&self, id: &mut VersionId) {
        id.number = self.number(&id.name, id.number);
        self.follow_name(&mut id.name);
    }

    fn follow_name(&self, name: &mut Name) {
        if let Some(new) = self.name(name) {
            *name = new;
        }
    }

    fn follow_version(&self, held: &mut Held) {
        let Version { name, capture, put_by, adapts, derived_from, .. } = &*held.version;
        let runs = capture.iter().map(|own| &own.run).chain(put_by.iter().map(|own| &own.run));
        let parents = adapts.iter().chain(derived_from).map(|id| &id.name);
        if !runs.chain(parents).chain([name]).any(|name| name.is_within(&self.from)) {
            return;
        }
        let version = Arc::make_mut(&mut held.version);
        version.number = self.number(&version.name, version.number);
        version.origin = version.origin.map(|origin| self.number(&version.name, origin));
        self.follow_name(&mut version.name);
        let twins = held.twins.iter_mut().map(|twin| &mut twin.capture);
        twins.chain(&mut version.capture).for_each(|capture| self.follow_name(&mut capture.run));
        version.put_by.iter_mut().for_each(|attempt| self.follow_name(&mut attempt.run));
        version.adapts.iter_mut().chain(&mut version.derived_from).for_each(|id| self.follow(id));
    }

    fn follow_run(&self, run: &mut Run) {
        for attempt in run.attempts.values_mut() {
            if let Some(new) = self.name(&attempt.run) {
                run.is_removed =
                    self.is_removal || run.is_removed && new.as_str().contains(REMOVED);
                let old = std::mem::replace(&mut attempt.run, new);
                attempt.first_name.get_or_insert(old);
            }
            if let Some(mut origin) = attempt.origin() {
                self.follow(&mut origin);
                attempt.resumed_from = Some(origin.to_string());
            }
            attempt.inputs.iter_mut().for_each(|input| self.follow(&mut input.version));
        }
        run.parents.values_mut().for_each(|parent| self.follow_name(&mut parent.run));
        run.reports.values_mut().for_each(|report| self.follow_name(&mut report.run));
        run.reads.values_mut().flatten().for_each(|(id, _)| self.follow(id));
    }
}

impl State {
    pub(super) fn rename(&mut self, renaming: &Renaming) {
        let (head, mut moved, mut last_numbers) = (self.head, Vec::new(), BTreeMap::new());
        for (old, history) in &mut self.names {
            history.versions.values_mut().for_each(|held| renaming.follow_version(held));
            let Some(new) = renaming.name(old).filter(|_| history.renamed_to.is_none()) else {
                continue;
            };
            let left = History {
                last_number: history.last_number,
                renamed_to: Some((new.clone(), renaming.number(old, 0))),
                ..History::default()
            };
            let History { last_number, versions, tags, .. } = std::mem::replace(history, left);
            last_numbers.insert(old.clone(), last_number);
            let trashed_in = renaming.is_removal.then_some(head);
            let versions = versions.into_values().map(|held| {
                (held.version.number, Held { trashed_in: held.trashed_in.or(trashed_in), ..held })
            });
            let history = History {
                last_number: renaming.number(old, last_number),
                versions: versions.collect(),
                tags: tags
                    .into_iter()
                    .map(|(tag, number)| (tag, renaming.number(old, number)))
                    .collect(),
                renamed_to: None,
            };
            moved.push((new, history));
        }
        self.names.extend(moved);
        self.renamings.insert(head, Renamed { renaming: renaming.clone(), last_numbers });
        for (name, mut run) in std::mem::take(&mut self.runs) {
            renaming.follow_run(&mut run);
            self.runs.insert(renaming.name(&name).unwrap_or(name), run);
        }
        self.leases
            .values_mut()
            .flat_map(|lease| &mut lease.reading)
            .for_each(|id| renaming.follow(id));
    }

    /// What has become of the name that something had at an entry.
    pub fn name_now(&self, name: &Name, entry: u64) -> Name {
        let later = self.renamings.range(entry.saturating_add(1)..).map(|(_, own)| &own.renaming);
        later.fold(name.clone(), |name, renaming| renaming.name(&name).unwrap_or(name))
    }

    /// What a version is called now, for someone who chose it from an older state.
    pub fn id_now(&self, mut id: VersionId) -> VersionId {
        for Renamed { renaming, last_numbers } in self.renamings.values() {
            if last_numbers.get(&id.name).is_some_and(|last| id.number <= *last) {
                renaming.follow(&mut id);
            }
        }
        id
    }

    /// Like [`State::find`], by any ref that the version has had.
    pub fn held_now(&self, id: VersionId) -> Option<&Held> {
        let VersionId { name, number } = self.id_now(id);
        self.find(&name, number)
    }

    /// Whether a name was given by a renaming after an entry.
    pub(crate) fn is_renamed_since(&self, name: &Name, entry: u64) -> bool {
        let mut later = self.renamings.range(entry.saturating_add(1)..);
        later.any(|(_, own)| name.is_within(&own.renaming.to))
    }

    /// Refuses a run that has been renamed. Going on under a run's old name would split it in two.
    /// `seen` is the state that the name was taken from.
    pub(crate) fn check_not_renamed(&self, run: &Name, seen: &State) -> Result<()> {
        let now = self.name_now(run, seen.head);
        if now == *run || !seen.is_taken(run) {
            return Ok(());
        }
        Err(Error::Refused(if self.runs.get(&now).is_some_and(|run| run.is_removed) {
            format!("{run} has just been removed; `tender undelete {run}/` brings it back")
        } else {
            format!("{run} has just been renamed to {now}; use that name")
        }))
    }

    /// What the last run that was removed under this name is called now, while its trash lasts.
    pub fn removed_as(&self, name: &Name) -> Option<&Name> {
        let start = format!("{name}{REMOVED}");
        let removed =
            self.runs.iter().filter(|(own, run)| run.is_removed && self.holds_within(own));
        let numbered = removed.filter_map(|(own, _)| {
            Some((own.as_str().strip_prefix(&start)?.parse::<u64>().ok()?, own))
        });
        Some(numbered.max()?.1)
    }

    /// The name that a removed run had, and the entry that removed it.
    pub fn removal_of(&self, run: &Name) -> Option<(Name, u64)> {
        let (name, entry) = run.as_str().rsplit_once(REMOVED)?;
        name.parse().ok().filter(|name| self.removed_as(name) == Some(run)).zip(entry.parse().ok())
    }

    pub fn is_of_removed_run(&self, name: &Name) -> bool {
        self.runs.iter().any(|(run, record)| record.is_removed && name.is_within(run))
    }

    fn holds_within(&self, name: &Name) -> bool {
        self.names_within(name).any(|(_, history)| !history.versions.is_empty())
    }

    /// Whether `name`, or a name below it, has a version or is a run's.
    pub fn is_taken(&self, name: &Name) -> bool {
        self.holds_within(name) || self.runs.keys().any(|run| run.is_within(name))
    }

    /// Checks a renaming, and works out its numbers.
    pub fn renaming(&self, from: &Name, to: &Name) -> Result<Renaming> {
        let refuse = |cause: String| Err(Error::Refused(cause));
        if !self.is_taken(from) {
            self.history(from)?;
        } else if to.is_within(from) || from.is_within(to) {
            return refuse(format!(
                "{from} and {to} overlap; choose a name that is not above or below the old one"
            ));
        } else if self.is_taken(to) {
            return refuse(format!("{to} is in use; choose another name"));
        }
        let is_of_outer_run = |held: &Held| {
            held.version.capture.as_ref().filter(|own| !own.run.is_within(from)).cloned()
        };
        if let Some(capture) = self
            .names_within(from)
            .find_map(|(_, history)| history.versions.values().find_map(is_of_outer_run))
        {
            return refuse(format!(
                "{from} is part of the run {}; rename that instead",
                capture.run
            ));
        }
        let open = self.leases.values().filter_map(|lease| lease.run.as_ref());
        if let Some(run) = open.into_iter().find(|run| run.is_within(from) || run.is_within(to)) {
            return refuse(format!(
                "{run} is running; wait for it to end. If it was killed, run `tender flush` on its machine, or `tender tidy --apply` to give up what it had not stored"
            ));
        }
        let mut renaming = Renaming {
            from: from.clone(),
            to: to.clone(),
            shifts: BTreeMap::new(),
            is_removal: false,
        };
        for old in self.names.keys().chain(self.runs.keys()).filter(|own| own.is_within(from)) {
            let Some(new) = renaming.name(old) else {
                return refuse(format!(
                    "{old} would be too long as part of {to}; choose a shorter name"
                ));
            };
            // A name that gets its own versions back gives them their old numbers.
            let past =
                self.names.get(&new).filter(|past| past.renamed_to != Some((old.clone(), 0)));
            renaming.shifts.extend(past.map(|past| (old.clone(), past.last_number)));
        }
        Ok(renaming)
    }

    /// The renaming that removes a run. Renaming keeps the run's bill and its trash apart from the
    /// next run of that name.
    pub fn removal(&self, run: &Name) -> Result<Renaming> {
        let to = format!("{run}{REMOVED}{}", self.head + 1).parse()?;
        Ok(Renaming { is_removal: true, ..self.renaming(run, &to)? })
    }
}

impl Pool {
    /// Writes the renaming that `decide` makes of the newest state.
    pub fn rename(&self, decide: impl Fn(&State) -> Result<Renaming>) -> Result<Renaming> {
        let mut done = decide(&self.state())?;
        self.transact(|state| {
            done = decide(state)?;
            Ok(vec![Op::Rename(done.clone())])
        })?;
        Ok(done)
    }
}
