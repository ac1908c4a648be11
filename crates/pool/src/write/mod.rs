//! Storing a version: chunks to packs, packs to shelves, and one entry that commits them all.

mod builder;
mod chunk;
mod copy;
mod delta_setting;
mod deltas;
mod index;
pub(crate) mod packer;
mod parts;
mod put;
mod reduce;
mod remote;
mod resume;
mod samples;
mod shared;
mod sketch;
mod source;
mod stamps;
mod tasks;

use std::collections::BTreeSet;
use std::sync::Arc;

use builder::{Builder, Built};
pub use delta_setting::Deltas;
pub(crate) use deltas::Catalogue;
pub use deltas::Outlook;
use index::Index;
pub use parts::{Part, Parts};
pub use reduce::{Reduction, Rehearsal};
pub use remote::RemoteSource;
use resume::UploadLog;
pub use source::{Source, SourceEntry, SourceEntryKind, SourceFile};

use crate::table::Slot;
use crate::{
    AttemptId, Capture, Checkpoint, Error, Kind, Lease, Name, Note, Op, Pool, Precondition, Report,
    Result, Save, ShelfId, State, Version, VersionId,
};

/// The most times that a version is rebuilt. Each rebuild follows the loss of a shared pack, or a
/// tidy that dropped a shared chunk at just the wrong moment.
const REBUILDS_MAX: u32 = 4;

/// Everything about a version that its files do not say.
#[derive(Debug, Clone)]
pub struct Draft {
    pub name: Name,
    pub kind: Kind,
    pub step: Option<u64>,
    /// A version that this one is likely to resemble.
    pub base: Option<Arc<Version>>,
    pub deltas: Deltas,
    /// What the rules will do to the version. Set if a rule will prune its relatives.
    pub outlook: Option<Outlook>,
    /// See [`Version::adapts`].
    pub adapts: Option<VersionId>,
    pub derived_from: Vec<VersionId>,
    /// See [`Version::source`].
    pub source: Option<String>,
    /// See [`Version::put_by`].
    pub put_by: Option<AttemptId>,
    /// Notes to commit with the version.
    pub notes: Vec<Note>,
    pub tags: Vec<String>,
    /// When the version's files were made, if it is to be dated by that.
    pub time: Option<jiff::Timestamp>,
    /// Read every file, even those that look unchanged since the last `put`.
    pub reread: bool,
    pub capture: Option<Capture>,
    pub checkpoint: Option<Checkpoint>,
    /// See [`Version::output_of`].
    pub output_of: Option<Save>,
    /// The attempt's report, recorded in the same entry, so that what an attempt measured outlives
    /// its machine.
    pub report: Option<Report>,
}

impl Draft {
    pub fn new(name: Name, kind: Kind) -> Self {
        Self {
            name,
            kind,
            step: None,
            base: None,
            deltas: Deltas::Auto,
            outlook: None,
            adapts: None,
            derived_from: Vec::new(),
            source: None,
            put_by: None,
            notes: Vec::new(),
            tags: Vec::new(),
            time: None,
            reread: false,
            capture: None,
            checkpoint: None,
            output_of: None,
            report: None,
        }
    }
}

/// What is to be stored: a [`Source`], or a version in another pool.
trait WriteInput {
    /// Fingerprints of the content, in ascending order.
    fn fingerprints(&self) -> &[u32];

    /// Gives the builder every entry. It may be called again.
    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()>;

    /// If the input is only one node's part of a version: its files' paths there.
    fn paths_of_part(&self) -> Option<&BTreeSet<Vec<u8>>> {
        None
    }

    /// Whether new chunks are read back from the store before the commit.
    fn reads_back(&self) -> bool {
        false
    }
}

impl Pool {
    /// Stores under a lease of its own. After a failure the lease stays open, so that what arrived can be used.
    fn store_alone(
        &self,
        verb: &str,
        draft: &Draft,
        input: &mut dyn WriteInput,
    ) -> Result<Arc<Version>> {
        let mut store = || {
            self.open_lease(&format!("{verb} {}", draft.name), None)?
                .store(draft, input, true, None)
        };
        match store() {
            // A tidy took this writer for dead.
            Err(Error::Conflict(Precondition::LeaseOpen)) => store(),
            stored => stored,
        }
    }
}

impl Lease {
    /// Uploads a version's data. `own` are the shelves that this writer has uploaded already.
    fn build(
        &self,
        draft: &Draft,
        input: &mut dyn WriteInput,
        own: &BTreeSet<ShelfId>,
        deltas: Deltas,
        log: &mut UploadLog,
    ) -> Result<Built> {
        self.pool().close_unmounted_tiers();
        let related = related(&self.pool().state(), draft, input.fingerprints());
        let offered = |version: &Version| match input.paths_of_part() {
            Some(paths) => parts::offered_by(self.pool(), version, &draft.name, paths),
            None => self.pool().needed_by([version]),
        };
        let index = Index::load(self.pool(), own, (&related, &offered), deltas)?;
        let mut builder = Builder::new(self, Arc::new(index), log);
        input.fill(&mut builder)?;
        builder.finish()
    }

    /// Builds and commits a version. For `derived`, see [`Lease::commit_parts_with`].
    fn store(
        &self,
        draft: &Draft,
        input: &mut dyn WriteInput,
        then_close: bool,
        derived: Option<&(Version, Built)>,
    ) -> Result<Arc<Version>> {
        let pool = self.pool();
        let mut log = UploadLog::open(pool, &draft.name);
        let (mut own, mut deltas) = (log.recover(self)?, draft.deltas);
        for rebuilds in 0.. {
            let built = self.build(draft, input, &own, deltas, &mut log)?;
            if input.reads_back() {
                let has_deltas =
                    |id| pool.state().shelves.get(id).is_some_and(|shelf| shelf.deltas > 0);
                match self.unless_swept(self.read_back(&own, &built, deltas)) {
                    // The fault may be in a base that the pool already had.
                    Err(Error::Damaged(_))
                        if deltas != Deltas::Off
                            && (own.iter().any(has_deltas)
                                || built.shelves.iter().any(|shelf| shelf.deltas > 0)) =>
                    {
                        deltas = Deltas::Off;
                        self.add_shelves(built.unnamed())?;
                        own.extend(built.shelves.iter().map(|shelf| shelf.id));
                        continue;
                    }
                    read => read?,
                }
            }
            own.extend(built.shelves.iter().map(|shelf| shelf.id));
            let mut finished = log.abandoned_leases(&pool.state());
            finished.remove(&self.id());
            finished.extend(then_close.then_some(self.id()));
            let version = self.version_of(draft, &built, sketch::of(input.fingerprints()));
            let checked = self.check_shared(&built);
            match checked
                .and_then(|()| self.commit(draft, version, &built, &own, &finished, derived))
            {
                Err(Error::Conflict(Precondition::NeedsHeld)) if rebuilds < REBUILDS_MAX => {
                    self.add_shelves(built.unnamed())?
                }
                committed => return committed.inspect(|_| log.discard()),
            }
        }
        Err(Error::Conflict(Precondition::NeedsHeld))
    }

    fn read_back(
        &self,
        recovered: &BTreeSet<ShelfId>,
        built: &Built,
        deltas: Deltas,
    ) -> Result<()> {
        let (view, state) = (self.pool().foreseeing(built.shelves.iter()), self.pool().state());
        for shelf in recovered.iter().filter_map(|id| state.shelves.get(id)).chain(&built.shelves) {
            // A delta that has lost its base is never committed.
            let is_usable = |slot: &Slot| {
                !slot.is_delta() || deltas != Deltas::Off && view.has_bases(slot).unwrap_or(true)
            };
            view.read_back(&*self.pool().table_of(shelf)?, is_usable)?;
        }
        Ok(())
    }

    /// The version to commit. Its number and what it adds are known only at the commit.
    fn version_of(&self, draft: &Draft, built: &Built, sketch: Vec<u32>) -> Version {
        Version {
            name: draft.name.clone(),
            number: 0,
            kind: draft.kind,
            step: draft.step,
            time: draft.time.unwrap_or_else(|| self.pool().options().environment.now()),
            lease: self.id(),
            files: built.files,
            bytes: built.bytes,
            added_bytes: 0,
            root: built.root,
            needs: built.needs.clone(),
            shelves: built.needed_shelves.clone(),
            tensors: built.tensors,
            sketch,
            capture: draft.capture.clone(),
            checkpoint: draft.checkpoint.clone(),
            output_of: draft.output_of.clone(),
            origin: None,
            nonfinite: built.nonfinite,
            adapts: draft.adapts.clone(),
            derived_from: draft.derived_from.clone(),
            source: draft.source.clone(),
            put_by: draft.put_by.clone(),
        }
    }

    fn commit(
        &self,
        draft: &Draft,
        mut version: Version,
        built: &Built,
        own: &BTreeSet<ShelfId>,
        finished: &BTreeSet<crate::LeaseId>,
        derived: Option<&(Version, Built)>,
    ) -> Result<Arc<Version>> {
        self.pool().transact(|state| {
            let shelves = own.iter().filter_map(|id| state.shelves.get(id)).chain(built.unnamed());
            version.added_bytes =
                built.healed_bytes + shelves.map(|shelf| shelf.stored_bytes()).sum::<u64>();
            version.number = state.next_number(&draft.name);
            // The version's base model may have been renamed during the upload, and rules keep that
            // by this ref.
            for id in version.adapts.iter_mut().chain(&mut version.derived_from) {
                *id = state.id_now(id.clone());
            }
            let mut ops: Vec<_> = built.unnamed().iter().cloned().map(Op::AddShelf).collect();
            ops.push(Op::Commit(Arc::new(version.clone())));
            let (name, number) = (&version.name, version.number);
            let notes = draft.notes.iter().cloned();
            ops.extend(notes.map(|note| Op::Note { name: name.clone(), number, note }));
            let tags = draft.tags.iter().cloned();
            ops.extend(tags.map(|tag| Op::Tag { name: name.clone(), tag, number: Some(number) }));
            if let Some((other, built)) = derived {
                ops.extend(built.unnamed().iter().cloned().map(Op::AddShelf));
                ops.push(Op::Commit(Arc::new(Version {
                    number: state.next_number(&other.name),
                    added_bytes: built.unnamed().iter().map(|shelf| shelf.stored_bytes()).sum(),
                    derived_from: vec![version.id()],
                    ..other.clone()
                })));
            }
            ops.extend(draft.report.clone().map(Op::Report));
            ops.extend(finished.iter().map(|&lease| Op::CloseLease { lease }));
            Ok(ops)
        })?;
        Ok(Arc::new(version))
    }

    fn add_shelves(&self, shelves: &[Arc<crate::Shelf>]) -> Result<()> {
        self.pool().transact(|_| Ok(shelves.iter().cloned().map(Op::AddShelf).collect())).map(drop)
    }
}

/// The versions worth comparing with, likeliest first.
fn related(state: &State, draft: &Draft, fingerprints: &[u32]) -> Vec<Arc<Version>> {
    let mut versions: Vec<_> =
        previous(state, &draft.name).into_iter().chain(draft.base.clone()).collect();
    let anchor = draft.outlook.iter().filter_map(|outlook| outlook.anchor.clone());
    for version in anchor.chain(sketch::best_matches(state, fingerprints)) {
        if !versions.contains(&version) {
            versions.push(version);
        }
    }
    versions
}

/// The last version stored under a name, even if it is in the trash.
fn previous(state: &State, name: &Name) -> Option<Arc<Version>> {
    let versions = state.names.get(name)?.versions.values().map(|held| &held.version);
    versions.max_by_key(|version| version.place()).cloned()
}
