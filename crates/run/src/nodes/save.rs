//! The nodes' shares of one save: which they are, whether their union is whole, and whether more may come.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use jiff::Timestamp;
use tender_checkpoints::{Kept, candidate_of, has_nodes_own_copies, nanos_of};
use tender_codec::ReadAt;
use tender_layouts::{Evidence, Facts, File, Layouts, Verdict, is_of_one_rank, shards_among};
use tender_pool::{Checkpoint, Entry, Error, Form, Pool, Result, Version};
use tender_saves::{Ending, Habit, QUIET, shape_of};

use super::crew::{Crew, Sent};
use super::pairing::{Sighted, pair};
use super::status::NodeStatus;

/// A node that has written nothing this long after the first save of a series is taken to have no share in it.
pub(super) const NO_SHARE_AFTER: Duration = Duration::from_secs(30);
/// Shares that began this close are of one save, unless a node says that it was away.
const TOGETHER: Duration = Duration::from_millis(200);

/// The shares of one save, by node and in order.
pub(super) struct SharedSave<'a> {
    pub(super) names: Vec<String>,
    pub(super) shares: Vec<&'a Sent>,
}

impl SharedSave<'_> {
    pub(super) fn record(&self) -> &Checkpoint {
        &self.shares[0].record
    }

    /// When the save began. With the path, that tells this save from any other of the attempt.
    pub(super) fn began(&self) -> Option<Timestamp> {
        Timestamp::from_nanosecond(self.shares[0].share.began).ok()
    }

    /// Whether the save is only what nodes have added to shares that are stored already.
    pub(super) fn is_late(&self) -> bool {
        self.shares.iter().all(|sent| sent.share.index > 0)
    }

    /// Each node's last share.
    fn lasts(&self) -> impl Iterator<Item = &&Sent> {
        self.shares.chunk_by(|a, b| a.node == b.node).filter_map(<[_]>::last)
    }

    /// The id of the job's program, if some node has seen its job save beside Tender, and none has
    /// seen it elsewhere. One whose job had ended by the time that it looked has no say.
    pub(super) fn local_program(&self) -> Option<u32> {
        let is_anywhere_else = self.shares.iter().any(|sent| sent.share.is_from_elsewhere);
        self.lasts().find_map(|sent| sent.record.local_program).filter(|_| !is_anywhere_else)
    }

    /// The files of the save before that each node still had, untouched, when it sent its last share.
    pub(super) fn unchanged(&self) -> impl Iterator<Item = (u32, &String)> {
        self.lasts().flat_map(|sent| sent.share.unchanged.iter().map(|path| (sent.node, path)))
    }

    /// Whether a file was written for the save before, and differs only by number from one of this
    /// save's. Once the job has fewer ranks, that is the shard of one which has gone.
    pub(super) fn replaces(&self, old: &Entry, before: &Checkpoint) -> bool {
        let began = before.written.map(|began| began.as_nanosecond() - self.shares[0].share.error);
        let shape = shape_of(&String::from_utf8_lossy(&old.path));
        let mut files = self.shares.iter().flat_map(|sent| &sent.share.files);
        Some(nanos_of(old.modified) + TOGETHER.as_nanos() as i128) >= began
            && files.any(|file| shape_of(&file.path) == shape)
    }

    /// For a single file: the checkpoint that another node saved to the same path at about the same time.
    pub(super) fn fellow_among<'k>(
        &self,
        stored: impl Iterator<Item = &'k Kept>,
    ) -> Option<&'k Kept> {
        let (record, share) = (self.record(), &self.shares[0].share);
        let first = if candidate_of(record).is_overwritten() {
            NO_SHARE_AFTER.as_nanos() as i128
        } else {
            i128::MAX
        };
        let reach = share.gap.map_or(first, |gap| gap / 2);
        let apart = |kept: &'k Kept| {
            Some(((kept.record.written?.as_nanosecond() - share.began).abs(), kept))
        };
        let near = stored
            .filter(|kept| kept.record.path == record.path && !kept.is_twin())
            .filter_map(apart);
        near.filter(|(apart, _)| *apart < reach)
            .min_by_key(|(apart, _)| *apart)
            .map(|(_, kept)| kept)
    }

    pub(super) fn judge(&self, crew: &Crew, layouts: &Layouts) -> Result<Verdict> {
        let (mut files, mut siblings) = (BTreeMap::new(), BTreeMap::new());
        for sent in &self.shares {
            sent.share
                .files
                .iter()
                .for_each(|file| _ = files.entry(&file.path).or_insert((file, &sent.part)));
            siblings.insert(sent.node, &sent.share.siblings);
        }
        let lease = crew.run_lease.current();
        let open = |file: &File| {
            let (_, part) = files.get(&file.path).ok_or(io::ErrorKind::NotFound)?;
            let bytes = lease.join_parts(&[("", part)]).and_then(|parts| parts.read(&file.path));
            Ok(Box::new(bytes.map_err(io::Error::other)?) as Box<dyn ReadAt>)
        };
        let judged = layouts.judge_saved(&Evidence {
            candidate: &candidate_of(self.record()),
            files: &Vec::from_iter(files.values().map(|(file, _)| File::clone(file))),
            siblings: Some(&Vec::from_iter(siblings.into_values().flatten().cloned())),
            world: self.shares.iter().map(|sent| sent.share.world).max().unwrap_or(1),
            open: &open,
        });
        judged.map_err(|error| Error::of_read("a node's part of the save", error))
    }

    /// When the last node began, if that may have been a later save to the path than the first node's.
    fn doubtful_beginning(&self) -> Option<i128> {
        let shares = || self.shares.iter().map(|sent| &sent.share);
        let (first, last) =
            (shares().map(|share| share.began).min()?, shares().map(|share| share.began).max()?);
        let is_spread = candidate_of(self.record()).is_overwritten()
            && last - first > TOGETHER.as_nanos() as i128;
        let late =
            shares().filter(|share| share.is_late || is_spread).map(|share| share.began).max();
        late.filter(|_| self.shares.iter().any(|sent| sent.node != self.shares[0].node))
    }

    fn paths(&self) -> impl Iterator<Item = &str> {
        self.shares.iter().flat_map(|sent| &sent.share.files).map(|file| file.path.as_str())
    }

    /// Whether the save has every file of an earlier attempt's checkpoint, in which no node had a
    /// file of its own.
    pub(super) fn repeats(&self, pool: &Pool, earlier: &Version) -> Result<bool> {
        let state = pool.state();
        let had_several_nodes = state.maker_of(earlier).is_some_and(|attempt| attempt.nodes > 1);
        if !had_several_nodes
            || self.paths().any(is_of_one_rank)
            || has_nodes_own_copies(pool, earlier)?
        {
            return Ok(false);
        }
        let entries = pool.entries(earlier).collect::<Result<Vec<_>>>()?;
        let files = entries.iter().filter(|entry| entry.file().is_some());
        let before = files.filter_map(|entry| str::from_utf8(&entry.path).ok());
        let habit_of =
            |paths: &mut dyn Iterator<Item = &str>| Habit::of(paths.map(|path| (path, 0)));
        Ok(shards_among(before.clone()).is_empty()
            && habit_of(&mut self.paths()).has_the_names_of(&habit_of(&mut before.clone())))
    }

    /// A node that may have more of a save which its layout finds whole. `writers_are_known` if an
    /// earlier save has shown that a node which has written nothing has no share.
    pub(super) fn awaited(
        &self,
        crew: &Crew,
        facts: &Facts,
        writers_are_known: bool,
    ) -> Result<Option<u32>> {
        let (record, seat) = (self.record(), &crew.seat);
        let last_of =
            |node: u32| self.shares.iter().rfind(|sent| sent.node == node).map(|sent| &sent.share);
        // A plain script's ranks may each have another file to write.
        let is_counted = facts.ranks >= seat.node.count as usize
            && (facts.layout != "torch-save" || facts.resumable || record.form == Form::Files);
        let late = self.doubtful_beginning();
        // A folder can hold more files of each rank than its layout counts, such as `rng_3.pt`.
        let has_only_counted_files = is_counted && record.form == Form::Files;
        let is_sure = |node: u32| {
            record.form == Form::File
                || last_of(node)
                    .is_some_and(|last| last.is_as_before.unwrap_or(has_only_counted_files))
        };
        let doubted = Vec::from_iter(
            seat.keepers.iter().copied().filter(|&node| late.is_some() || !is_sure(node)),
        );
        let has_finished = |node: u32, (status, is_silent): &(NodeStatus, bool)| {
            let has_ended_well = matches!(status.ending, Some(Ending::Succeeded | Ending::Stopped));
            let is_quiet_since =
                |time: i128, wait: Duration| status.quiet_until > time + wait.as_nanos() as i128;
            let mut at_its_path = status.saves.iter().filter(|own| own.path == record.path);
            let Some(last) = last_of(node) else {
                let since =
                    self.shares.iter().map(|sent| sent.share.began).max().unwrap_or_default();
                let has_none = has_ended_well
                    || writers_are_known
                    || is_counted
                    || is_quiet_since(since, NO_SHARE_AFTER);
                return has_none
                    && match status.ending {
                        Some(Ending::Succeeded) => at_its_path.next().is_none(),
                        _ => !status.series.contains(&record.series),
                    };
            };
            let mut saves = status
                .saves
                .iter()
                .skip_while(|own| (&own.path, own.began) != (&record.path, last.began));
            let is_all_here = saves.next().is_some_and(|own| own.shares <= last.index + 1);
            let moved_on =
                saves.filter(|later| later.series == record.series).map(|later| later.began).max();
            // What a node saw late may be a second save, which this node must show that it has not made.
            let is_same_save = late.is_none_or(|late| {
                let is_nearest =
                    at_its_path.all(|own| (own.began - late).abs() >= (last.began - late).abs());
                is_nearest
                    && (last.began == late
                        || has_ended_well
                        || moved_on > Some(late)
                        || is_quiet_since(late, QUIET))
            });
            let is_quiet = is_quiet_since(last.taken, QUIET) || has_ended_well;
            // A job that dies just after its first save keeps it, if the layout has counted its ranks.
            let has_died_after = is_counted && (status.ending.is_some() || *is_silent);
            let has_no_more = status.ending == Some(Ending::Succeeded)
                || moved_on.is_some()
                || (is_quiet || has_died_after) && last.is_as_before.is_none();
            // A machine that is lost may not have announced what it sent.
            let is_all_here = is_all_here
                || *is_silent && !status.saves.iter().any(|own| own.began == last.began);
            is_same_save && (is_sure(node) || is_all_here && has_no_more)
        };
        Ok(doubted
            .iter()
            .zip(crew.hear(&doubted)?)
            .find(|(node, heard)| !has_finished(**node, heard))
            .map(|(node, _)| *node))
    }
}

/// Groups the shares into saves, oldest first. A single file is a save of its own, whatever other
/// nodes have at its path.
pub(super) fn saves_in(sent: &BTreeMap<String, Sent>) -> Vec<SharedSave<'_>> {
    let sighted = |Sent { node, share, .. }: &Sent| Sighted {
        began: share.began,
        node: *node,
        gap: share.gap,
        error: share.error,
    };
    let mut by_path = BTreeMap::<_, Vec<_>>::new();
    for (name, sent) in sent.iter().filter(|(_, sent)| !sent.share.is_loose) {
        let alone = (sent.record.form == Form::File).then_some(sent.node);
        by_path.entry((&sent.record.path, alone)).or_default().push((name, sent));
    }
    let mut saves = Vec::new();
    for mut shares in by_path.into_values() {
        shares.sort_by_key(|(_, sent)| (sent.node, sent.share.index));
        for save in pair(shares.iter().map(|(_, sent)| sighted(sent)).collect()) {
            let save = BTreeSet::from_iter(save);
            let (names, shares) = shares
                .iter()
                .filter(|(_, sent)| save.contains(&sighted(sent)))
                .map(|(name, sent)| (String::clone(name), *sent))
                .unzip();
            saves.push(SharedSave { names, shares });
        }
    }
    saves.sort_by_key(|save| (save.began(), save.shares[0].node));
    saves
}
