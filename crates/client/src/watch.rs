//! Following the checkpoints of a run or a sweep, each once, across restarts.
//!
//! A checkpoint is known by the journal entry that stored it, which a stripped copy shares.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use tender_codec::Hash;
use tender_layouts::{Rank, rank_of};
use tender_pool::{Held, Kind, Name, PathContext, Pool, State, Version};
use tender_storage::create_private_folder;

use crate::{Client, Pin, typed};

pub struct Watch {
    pool: Pool,
    name: Name,
    /// Whether the watch is for all the names below `name`.
    is_prefix: bool,
    /// Where `done` is kept.
    file: PathBuf,
    done: BTreeSet<u64>,
    /// The checkpoints handed out since the watch was opened, done or not.
    offered: BTreeSet<u64>,
    /// The checkpoint that is being dealt with, which rules leave alone meanwhile.
    last: Option<(u64, Option<Pin>)>,
    is_reachable: bool,
}

impl Watch {
    /// Opens a watch on `text`, a name or a prefix ending in `/`. Watches with the same `id` share
    /// their place. With `new_only`, a watch that has no place yet skips what is stored already.
    pub fn open(
        client: &Client,
        pool: Pool,
        text: &str,
        id: &[u8],
        new_only: bool,
    ) -> Result<Self> {
        let (text, state) = (text.trim(), pool.state());
        let key = Hash::of_parts(&[state.pool.as_bytes(), text.as_bytes(), b"\0", id]);
        let file = client.state_folder()?.join("watch").join(format!("{key:.32}.json"));
        let (name, is_prefix) = (typed(text.trim_end_matches('/'))?, text.ends_with('/'));
        let mut watch = Self {
            pool,
            name,
            is_prefix,
            file,
            done: BTreeSet::new(),
            offered: BTreeSet::new(),
            last: None,
            is_reachable: true,
        };
        match std::fs::read(&watch.file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                watch.done =
                    watch.watched(&state).filter(|_| new_only).map(|held| held.stored_in).collect();
                watch.save()?;
            }
            read => {
                let advice =
                    || format!("{} is damaged; remove it to start again", watch.file.display());
                watch.done = serde_json::from_slice(&read.at(&watch.file)?).with_context(advice)?;
            }
        }
        if !state.is_taken(&watch.name) {
            (client.voice.note)(&format!("nothing is stored as {text} yet"));
        }
        Ok(watch)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Whether the watch is on a prefix. `sweep` means `sweep/` if nothing has that exact name.
    fn is_prefix(&self, state: &State) -> bool {
        self.is_prefix
            || !state.runs.contains_key(&self.name) && !state.names.contains_key(&self.name)
    }

    /// The versions that the watch follows. Below a name, only checkpoints and models count, and
    /// not output, data or an optimizer's own file.
    fn watched<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Held> {
        let is_prefix = self.is_prefix(state);
        state.names_within(&self.name).flat_map(|(_, history)| history.versions.values()).filter(
            move |Held { version, .. }| {
                let is_auxiliary = version
                    .checkpoint
                    .as_ref()
                    .is_some_and(|own| rank_of(&own.path, own.resumable) == Rank::Auxiliary);
                version.name == self.name
                    || (is_prefix || version.belongs_to(&self.name))
                        && !is_auxiliary
                        && matches!(version.kind, Kind::Checkpoint | Kind::Model)
            },
        )
    }

    /// The oldest checkpoint not yet handed out, by the current journal. Without `must_answer`, a
    /// pool that is out of reach counts as having nothing new.
    pub fn poll(&mut self, must_answer: bool) -> Result<Option<Arc<Version>>> {
        self.release();
        match self.pool.refresh() {
            Err(error)
                if !must_answer
                    && error.storage_kind() == Some(tender_storage::ErrorKind::Unreachable) =>
            {
                if std::mem::take(&mut self.is_reachable) {
                    self.pool.warn(&format!("{error}; still watching"));
                }
                return Ok(None);
            }
            refreshed => self.is_reachable = refreshed.map(|()| true)?,
        }
        let state = self.pool.state();
        let is_new = |held: &&Held| {
            // A checkpoint waits for the rest of its save, unless that will never come.
            let is_whole = state.is_closed(&held.version)
                || held.version.save().is_some_and(|save| save.closing == 0);
            held.trashed_in.is_none()
                && is_whole
                && ![&self.done, &self.offered].iter().any(|set| set.contains(&held.stored_in))
        };
        let next = self
            .watched(&state)
            .filter(is_new)
            .min_by_key(|held| (held.stored_in, held.version.number));
        let next = next.map(|held| (held.stored_in, held.version.clone()));
        self.offered.extend(next.as_ref().map(|(entry, _)| *entry));
        self.last = next.as_ref().map(|(entry, _)| (*entry, None));
        Ok(next.map(|(_, version)| version))
    }

    /// Keeps rules off the last checkpoint handed out, until the next poll.
    pub fn hold(&mut self, version: &Arc<Version>) {
        if let Some((_, pin)) = &mut self.last {
            *pin =
                Some(Pin::new(self.pool.clone(), version.clone(), format!("watch {}", self.name)));
        }
    }

    pub fn release(&mut self) {
        self.last = None;
    }

    /// Records that the last checkpoint handed out has been dealt with. Otherwise the next watch
    /// gets it again.
    pub fn finish(&mut self) -> Result<()> {
        self.done.extend(self.last.take().map(|(entry, _)| entry));
        self.save()
    }

    /// Whether there are runs, and each has ended in success or failure, as of the last poll.
    pub fn have_runs_ended(&self) -> bool {
        let state = self.pool.state();
        let is_meant =
            |run: &Name| *run == self.name || self.is_prefix(&state) && run.is_within(&self.name);
        self.is_reachable
            && state.runs.iter().any(|(name, run)| is_meant(name) && !run.is_removed)
            && !state.leases.values().filter_map(|lease| lease.run.as_ref()).any(is_meant)
    }

    fn save(&self) -> Result<()> {
        let folder = self.file.parent().unwrap_or(&self.file);
        create_private_folder(folder).at(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder).at(folder)?;
        new.write_all(&serde_json::to_vec(&self.done)?).at(&self.file)?;
        new.as_file().sync_data().at(&self.file)?;
        new.persist(&self.file).map_err(|error| error.error).at(&self.file)?;
        Ok(())
    }
}
