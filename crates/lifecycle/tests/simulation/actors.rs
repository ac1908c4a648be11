//! What each actor does, and the checks once all have ended.

use std::hash::Hasher;
use std::path::Path;
use std::sync::Arc;

use jiff::SignedDuration;
use parking_lot::Mutex;
use tender_lifecycle::{Done, Frozen, Tending, Terms, TidyPlan};
use tender_policy::Settings;
use tender_pool::testing::{MemoryFiles, TINY, codecs_in, named_keys};
use tender_pool::{
    ArchiveSearch, Attempt, Capture, Checkpoint, Deltas, Draft, Kind, Lease, Options, Pool,
    Progress, Result, Version,
};
use tender_storage::{ErrorKind, Speed, Store};

use crate::harm::{rot, sabotage};
use crate::model::Model;
use crate::stock::{EDITIONS, OPTIMIZER, RULES, STOCK, stock};
use crate::tier::{TIERS, Tier};
use crate::world::{ACTORS, Marks, Process, RUN, Setup, World};

const TURNS: u64 = 4;

pub(crate) struct Outcome {
    pub(crate) violations: Vec<String>,
    pub(crate) marks: Marks,
    pub(crate) trace: u64,
}

pub(crate) fn simulate(setup: Setup) -> Outcome {
    let (world, model, caches) =
        (&World::new(setup), &Mutex::new(Model::default()), tempfile::tempdir().unwrap());
    let (home, options) = at_rest(world);
    let (pool, _) = Pool::init(home, options).unwrap();
    if setup.has_rules() {
        let terms = Terms::new(&pool, Settings::parse(RULES).unwrap()).unwrap();
        pool.apply_settings(&terms.agreement(&pool, false)).unwrap();
    }
    if setup.seed % 3 == 2 {
        leave_sparse_packs(world, &pool, &mut model.lock()).unwrap();
    }
    std::thread::scope(|scope| {
        for number in 0..ACTORS {
            let cache = caches.path().join(number.to_string());
            let mut actor =
                Actor { world, model, number, process: None, attempt: None, unstored: None };
            scope.spawn(move || world.act(number, || actor.live(&cache)));
        }
    });
    world.land(&mut world.lock(), true);
    let mut model = model.lock();
    if let Err(error) = settle(world, &mut model) {
        model.violations.push(error.to_string());
    }
    let inner = world.lock();
    Outcome {
        violations: model.violations.clone(),
        marks: inner.marks.clone(),
        trace: inner.trace.finish(),
    }
}

/// Gives both tidiers something to compact from the start.
fn leave_sparse_packs(world: &World, pool: &Pool, model: &mut Model) -> Result<()> {
    let mut put = |files: MemoryFiles| {
        let draft = Draft {
            step: Some(model.offered.len() as u64),
            ..Draft::new("a".parse()?, Kind::Dataset)
        };
        model.offered.push(files.clone());
        pool.put(&files, &draft, &Progress::default())
    };
    let mut files = MemoryFiles(
        (0..STOCK).map(|number| (vec![b'a' + number as u8], stock(number, 0))).collect(),
    );
    let whole = put(files.clone())?;
    files.0.retain(|_, _| world.below(2) == 0);
    let part = put(files)?;
    model.acknowledge(&part, 0);
    pool.remove(&[whole], true)
}

/// The home tier, and the options that lead to the others.
fn connect(
    world: &World,
    process: Arc<Process>,
    store: Arc<dyn Store>,
    cache: Option<&Path>,
) -> (Arc<Tier>, Options) {
    let home = Arc::new(Tier::home(store, world.memory.clone()));
    let others = home.clone();
    let options = Options {
        limits: TINY,
        waived: world.setup.waived,
        cache: cache.map(Into::into),
        open_tier: Arc::new(move |location, class| {
            Ok(Arc::new(others.away(location, class.is_some_and(|class| class.is_archive))))
        }),
        ..Options::new(process, "actor".into())
    };
    (home, options)
}

/// With no faults and no turns.
fn at_rest(world: &Arc<World>) -> (Arc<Tier>, Options) {
    connect(world, Process::new(world, 0), world.memory.clone(), None)
}

/// Thaws it first, if it must.
pub(crate) fn read(pool: &Pool, version: &Version) -> Result<(MemoryFiles, bool)> {
    match MemoryFiles::read(pool, version) {
        Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => {
            Frozen::of(pool, &[version], ArchiveSearch::Everything)?.start(
                pool,
                &Terms::in_force(pool).unwrap(),
                Speed::Standard,
            )?;
            Ok((MemoryFiles::read(pool, version)?, true))
        }
        read => Ok((read?, false)),
    }
}

fn tidy(pool: &Pool, is_hasty: bool, empties_trash: bool) -> Result<(TidyPlan, Done)> {
    let mut terms = Terms::in_force(pool).unwrap();
    let settings = &mut terms.settings;
    settings.tidy.abandoned_after *= i32::from(!is_hasty);
    // Tidiers that disagree choose different packs of one shelf.
    settings.tidy.compact_above = (pool.options().environment.random() % 8) as f64 / 10.0;
    settings.trash.keep = SignedDuration::from_hours(i64::from(!empties_trash));
    pool.refresh()?;
    let plan = tender_lifecycle::plan(pool, terms, pool.options().environment.now())?;
    tender_lifecycle::apply(pool, &plan, &Progress::default()).map(|done| (plan, done))
}

/// What is stored must read back, before and after a tidy; and once it is all removed, nothing may remain.
fn settle(world: &Arc<World>, model: &mut Model) -> Result<()> {
    let open = || {
        let (home, options) = at_rest(world);
        Pool::open(home, options)
    };
    model.check_journal(&open()?);
    model.check_pool(&open()?);
    tidy(&open()?, true, true)?;
    let pool = open()?;
    model.check_journal(&pool);
    model.check_pool(&pool);
    let found = pool.verify(None, !model.rotted.is_empty(), &Progress::default())?;
    if !found.is_sound() && model.sabotages == 0
        || found.repaired.iter().any(|repaired| repaired == "the summary")
    {
        model.violations.push(format!("{found:?}"));
    }
    pool.remove(&Vec::from_iter(pool.state().held().map(|held| held.version.clone())), true)?;
    tidy(&pool, true, true)?;
    for folder in ["objects/", TIERS] {
        world.memory.list(folder, "", &mut |object| {
            model.violations.extend(
                object.key.contains("objects/").then(|| format!("{} is garbage", object.key)),
            )
        })?;
    }
    Ok(())
}

struct Actor<'a> {
    world: &'a Arc<World>,
    model: &'a Mutex<Model>,
    number: usize,
    process: Option<(Arc<Process>, Pool)>,
    attempt: Option<(u32, Arc<Lease>)>,
    /// A capture that the run tried to store, without hearing that it had.
    unstored: Option<Draft>,
}

impl Actor<'_> {
    fn live(&mut self, cache: &Path) {
        let share =
            if self.world.setup.hounds_the_run { [0, 0, 2, 4, 0, 4, 0][self.number] } else { 1 };
        for _ in 0..share * (TURNS + self.world.below(TURNS)) {
            let done = self.pool(cache).and_then(|pool| match self.number {
                0 | 1 => self.put(&pool),
                RUN => self.capture(&pool),
                3 => self.remove(&pool).and_then(|()| self.remove(&pool)),
                4 => self.read(&pool),
                _ => self.tidy(&pool),
            });
            if let Err(error) = done {
                self.model.lock().check_error(&error);
            }
        }
    }

    /// A process goes on with its stale state, until it crashes or ends.
    fn pool(&mut self, cache: &Path) -> Result<Pool> {
        if let Some((_, pool)) = self
            .process
            .as_ref()
            .filter(|(process, _)| !process.has_crashed() && self.world.below(8) > 0)
        {
            return Ok(pool.clone());
        }
        (self.process, self.attempt) = (None, None);
        let process = Process::new(self.world, self.number);
        let cache = (1..=2).contains(&self.number).then_some(cache);
        let (home, options) = connect(self.world, process.clone(), process.clone(), cache);
        let pool = Pool::open(home, options)?;
        Ok(self.process.insert((process, pool)).1.clone())
    }

    fn offer(&self, name: &str) -> Draft {
        let edition = self.world.below(EDITIONS);
        let file =
            |_| (vec![b'a' + self.world.below(5) as u8], stock(self.world.below(STOCK), edition));
        let mut files = MemoryFiles((0..1 + self.world.below(4)).map(file).collect());
        let is_checkpoint = name == "run" && self.world.setup.has_rules();
        files.0.extend(
            is_checkpoint.then(|| (OPTIMIZER.into(), stock(self.world.below(STOCK), edition))),
        );
        let mut model = self.model.lock();
        model.offered.push(files);
        Draft {
            step: Some(model.offered.len() as u64 - 1),
            deltas: [Deltas::Max, Deltas::Max, Deltas::Auto, Deltas::Off]
                [self.world.below(4) as usize],
            checkpoint: is_checkpoint
                .then(|| Checkpoint { resumable: true, ..Checkpoint::default() }),
            ..Draft::new(
                name.parse().unwrap(),
                if is_checkpoint { Kind::Checkpoint } else { Kind::Dataset },
            )
        }
    }

    fn files_of(&self, draft: &Draft) -> MemoryFiles {
        self.model.lock().offered[draft.step.unwrap() as usize].clone()
    }

    /// What has been lost or archived is no reason for a write to fail.
    fn store(&self, put: impl FnOnce() -> Result<Arc<Version>>) -> Result<()> {
        let sabotages = self.model.lock().sabotages;
        let stored = put();
        let mut model = self.model.lock();
        match &stored {
            Ok(version) => model.acknowledge(version, sabotages),
            Err(error)
                if error.storage_kind() == Some(ErrorKind::Archived)
                    && sabotages == model.sabotages =>
            {
                model.violations.push(format!("a write failed: {error}"))
            }
            Err(_) => {}
        }
        drop(model);
        self.mark_if(stored.is_ok() && sabotages > 0, "stored after sabotage");
        stored.map(drop)
    }

    fn put(&self, pool: &Pool) -> Result<()> {
        let draft = self.offer(["a", "b"][self.world.below(2) as usize]);
        let was_damaged = self.damaged(pool);
        self.store(|| pool.put(&self.files_of(&draft), &draft, &Progress::default()))?;
        self.mark_if(self.damaged(pool) < was_damaged, "damage healed");
        Ok(())
    }

    /// As a run does: one lease for many versions, and a capture that failed is tried again.
    fn capture(&mut self, pool: &Pool) -> Result<()> {
        let run = || "run".parse().unwrap();
        if self
            .attempt
            .as_ref()
            .is_none_or(|(_, lease)| !pool.state().leases.contains_key(&lease.id()))
        {
            let started = pool.options().environment.now();
            let blank = Attempt::new(run(), String::new(), started);
            self.attempt = Some(
                pool.start_attempt(blank, &pool.state())
                    .map(|(attempt, lease)| (attempt.number, Arc::new(lease)))?,
            );
        }
        let (attempt, lease) = self.attempt.clone().unwrap();
        let draft = match self.unstored.take() {
            Some(draft) if self.world.below(2) == 0 => draft,
            // The next checkpoint has much in common with the one that failed.
            failed => {
                let new = self.offer("run");
                let capture = Capture { run: run(), attempt, number: new.step.unwrap() as u32 };
                Draft { capture: Some(capture), ..failed.unwrap_or(new) }
            }
        };
        self.unstored = Some(draft.clone());
        self.store(|| lease.put(&self.files_of(&draft), &draft, &Progress::default()))?;
        self.unstored = None;
        if self.world.setup.has_rules() && self.world.below(2) == 0 {
            let (_, done) = Tending::new(run()).tend(pool, &Progress::default())?;
            self.mark_if(done.pruned + done.replaced.len() > 0, "run pruned");
        }
        Ok(())
    }

    fn any_live(&self, pool: &Pool) -> Result<Option<Arc<Version>>> {
        pool.refresh()?;
        let state = pool.state();
        let live: Vec<_> = state.names.values().flat_map(|history| history.live()).collect();
        Ok(live
            .get(self.world.below(live.len().max(1) as u64) as usize)
            .map(|&version| version.clone()))
    }

    fn remove(&self, pool: &Pool) -> Result<()> {
        let Some(version) = self.any_live(pool)? else { return Ok(()) };
        if self.world.setup.has_rules() && self.world.below(2) == 0 {
            return pool.tag(&version.to_string().parse()?, "kept").map(drop);
        }
        self.model.lock().ever_removed.insert(version.to_string());
        let (is_first, now) =
            (self.model.lock().may_be_gone.insert(version.to_string()), self.world.below(2) == 0);
        pool.remove(std::slice::from_ref(&version), now)?;
        if !now && self.world.below(2) == 0 {
            pool.undelete(std::slice::from_ref(&version))?;
            self.mark_if(true, "undelete");
            // An earlier removal that failed may yet land.
            self.model.lock().may_be_gone.retain(|gone| !is_first || *gone != version.to_string());
        }
        Ok(())
    }

    fn read(&self, pool: &Pool) -> Result<()> {
        self.harm(pool);
        let Some(version) = self.any_live(pool)? else { return Ok(()) };
        pool.note_read(&version, None);
        let (read, was_frozen) = read(pool, &version)?;
        self.mark_if(was_frozen, "thaw");
        self.model.lock().check_read(&version, &read);
        self.mark_if(true, "read");
        for codec in codecs_in(pool, &version)? {
            self.mark_if(codec == 3, "difference read");
            self.mark_if(codec == 4, "patch read");
        }
        if self.world.below(4) == 0 {
            let versions = Vec::from_iter(pool.state().held().map(|held| held.version.clone()));
            let found =
                pool.verify(Some(versions), self.world.below(2) == 0, &Progress::default())?;
            self.mark_if(found.repaired.iter().any(|key| key.ends_with(".pack")), "pack repaired");
            let mut model = self.model.lock();
            if !found.damaged.is_empty() && model.sabotages == 0 {
                model.violations.push(format!("{found:?}"));
            }
        }
        Ok(())
    }

    /// One schedule in eight has rot, and three have worse.
    fn harm(&self, pool: &Pool) {
        match self.world.setup.seed % 8 {
            _ if self.world.setup.is_calm || self.world.setup.hounds_the_run => {}
            7 => self.mark_if(rot(self.world, self.model), "rot"),
            2 | 3 | 5 if self.world.below(3) == 0 => {
                let done = sabotage(self.world, self.model, &named_keys(&pool.state()));
                done.into_iter().for_each(|done| self.mark_if(true, done));
            }
            _ => {}
        }
    }

    fn tidy(&self, pool: &Pool) -> Result<()> {
        let (plan, done) = tidy(
            pool,
            self.world.below(5) == 0 && !self.world.setup.hounds_the_run,
            self.world.below(3) > 0,
        )?;
        let mut model = self.model.lock();
        if model.sabotages == 0 {
            // A tidy whose new copy rots before it is read back keeps the original, and says so.
            let rotted =
                Vec::from_iter(model.rotted.iter().map(|key| format!("{key} did not read back")));
            let is_expected = |warning: &&String| {
                let mut causes = rotted.iter().map(String::as_str).chain(["no answer", "archive"]);
                causes.any(|cause| warning.contains(cause))
            };
            model.violations.extend(
                plan.warnings
                    .iter()
                    .chain(&done.warnings)
                    .filter(|warning| !is_expected(warning))
                    .cloned(),
            );
            let reasons = plan.kept_whole.iter().map(|(_, reason)| reason);
            model.violations.extend(reasons.filter(|reason| reason.contains("damaged")).cloned());
        }
        drop(model);
        self.mark_if(!plan.close.is_empty(), "lease closed");
        self.mark_if(done.compacted > 0, "compaction");

        self.mark_if(done.released > 0, "release");
        self.mark_if(done.pruned > 0, "prune");
        self.mark_if(!done.replaced.is_empty(), "strip");
        self.mark_if(done.moved > 0, "move");
        self.mark_if(
            plan.actions.iter().any(|action| action.heading.to.as_deref() == Some("home")),
            "move up",
        );
        Ok(())
    }

    fn damaged(&self, pool: &Pool) -> u32 {
        pool.state().shelves.values().map(|shelf| shelf.damaged).sum()
    }

    fn mark_if(&self, happened: bool, mark: &'static str) {
        if happened {
            self.world.lock().mark(mark);
        }
    }
}
