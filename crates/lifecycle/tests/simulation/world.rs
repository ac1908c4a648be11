//! The store, the clocks and the scheduler. Actors are threads, and only one at a time has the turn.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tender_pool::{Environment, Precondition};
use tender_storage::{
    Bytes, Error, ErrorKind, Location, MemoryStore, Object, Requests, Result, Stat, Store,
    Unfinished,
};

pub(crate) const ACTORS: usize = 7;
/// The actor that writes as a run does.
pub(crate) const RUN: usize = 2;

pub(crate) type Marks = BTreeMap<&'static str, u64>;
type Effect = Box<dyn Fn(&MemoryStore) -> Result<()> + Send>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Setup {
    pub(crate) seed: u64,
    pub(crate) waived: Option<Precondition>,
    /// No fault happens by chance.
    pub(crate) is_calm: bool,
    pub(crate) crash_at: Option<u64>,
    /// Only the run writes, its lease lasts, and the only fault is that it often loses a commit's reply.
    pub(crate) hounds_the_run: bool,
}

impl Setup {
    pub(crate) fn has_rules(self) -> bool {
        self.seed / 8 % 2 == 1 && !self.hounds_the_run
    }
}

pub(crate) struct World {
    pub(crate) setup: Setup,
    pub(crate) memory: Arc<MemoryStore>,
    inner: Mutex<Inner>,
    turns: [Condvar; ACTORS],
}

pub(crate) struct Inner {
    pub(crate) dice: SmallRng,
    pub(crate) marks: Marks,
    pub(crate) trace: DefaultHasher,
    now: Timestamp,
    turn: usize,
    calls: u64,
    /// For each actor that has not ended, the call until which it is paused.
    paused: BTreeMap<usize, u64>,
    /// Requests on their way, with the call at which each lands.
    late: Vec<(u64, Effect)>,
    /// Each schedule draws its own odds, so that between them they reach corners that one mix would not.
    fault_odds: f64,
    switch_odds: f64,
    pause_odds: f64,
}

impl Inner {
    pub(crate) fn mark(&mut self, mark: &'static str) {
        *self.marks.entry(mark).or_default() += 1;
    }
}

impl World {
    pub(crate) fn new(setup: Setup) -> Arc<Self> {
        let mut dice = SmallRng::seed_from_u64(setup.seed);
        let mut odds = |choices: [f64; 3]| *choices.choose(&mut dice).unwrap();
        let (fault_odds, switch_odds, pause_odds) =
            (odds([0.003, 0.01, 0.03]), odds([0.01, 0.05, 0.3]), odds([0.02, 0.1, 0.3]));
        let inner = Inner {
            dice,
            marks: Marks::new(),
            trace: DefaultHasher::new(),
            now: "2026-01-01T00:00Z".parse().unwrap(),
            turn: 0,
            calls: 0,
            paused: (0..ACTORS).map(|actor| (actor, 0)).collect(),
            late: Vec::new(),
            fault_odds: if setup.is_calm || setup.hounds_the_run { 0.0 } else { fault_odds },
            switch_odds,
            pause_odds,
        };
        Arc::new(Self {
            setup,
            memory: Arc::default(),
            inner: Mutex::new(inner),
            turns: Default::default(),
        })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock()
    }

    pub(crate) fn below(&self, end: u64) -> u64 {
        self.lock().dice.random_range(0..end)
    }

    /// Runs `work` as an actor. A panic in it still passes the turn on.
    pub(crate) fn act(&self, actor: usize, work: impl FnOnce()) {
        self.turns[actor].wait_while(&mut self.lock(), |inner| inner.turn != actor);
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let mut inner = self.lock();
        inner.paused.remove(&actor);
        self.pass_turn(&mut inner);
        drop(inner);
        ended.unwrap();
    }

    fn pass_turn(&self, inner: &mut Inner) {
        let soonest = inner.paused.values().copied().min().unwrap_or(0).max(inner.calls);
        let ready: Vec<_> = inner
            .paused
            .iter()
            .filter(|(_, until)| **until <= soonest)
            .map(|(&actor, _)| actor)
            .collect();
        if let Some(&next) = ready.choose(&mut inner.dice) {
            inner.turn = next;
            self.turns[next].notify_one();
        }
    }

    /// Before each storage call: time passes, late requests land, and another actor may go first.
    /// Long pauses are likeliest just before a change to the journal or a delete, where they hurt most.
    fn step(&self, actor: usize, is_decisive: bool) -> MutexGuard<'_, Inner> {
        let mut guard = self.lock();
        let inner = &mut *guard;
        let seconds =
            if inner.dice.random_bool(0.01) && !self.setup.hounds_the_run { 86_400 } else { 30 };
        inner.now += SignedDuration::from_secs(inner.dice.random_range(0..seconds));
        self.memory.set_time(inner.now);
        let pauses =
            inner.dice.random_bool(inner.pause_odds * if is_decisive { 1.0 } else { 0.03 });
        if pauses {
            inner.paused.insert(actor, inner.calls + inner.dice.random_range(10..500));
        }
        if pauses || inner.dice.random_bool(inner.switch_odds) {
            self.pass_turn(inner);
            self.turns[actor].wait_while(&mut guard, |inner| inner.turn != actor);
        }
        self.land(&mut guard, false);
        guard
    }

    pub(crate) fn land(&self, inner: &mut Inner, all: bool) {
        let calls = inner.calls;
        inner
            .late
            .extract_if(.., |(due, _)| all || *due <= calls)
            .for_each(|(_, effect)| _ = effect(&self.memory));
    }
}

/// One process's view of the world, until it crashes.
pub(crate) struct Process {
    world: Arc<World>,
    actor: usize,
    clock_error: SignedDuration,
    /// How many more calls fail without effect. After a crash, all of them.
    outage: Mutex<u64>,
}

impl Process {
    pub(crate) fn new(world: &Arc<World>, actor: usize) -> Arc<Self> {
        let hours = if world.below(3) == 0 && !world.setup.hounds_the_run {
            world.below(480) as i64 - 240
        } else {
            0
        };
        Arc::new(Self {
            world: world.clone(),
            actor,
            clock_error: SignedDuration::from_hours(hours),
            outage: Mutex::new(0),
        })
    }

    pub(crate) fn has_crashed(&self) -> bool {
        *self.outage.lock() > u64::MAX / 2
    }

    /// Returns whether this call meets a fault.
    fn begin(&self, key: &str, is_decisive: bool) -> Result<(MutexGuard<'_, Inner>, bool)> {
        let mut outage = self.outage.lock();
        if *outage > 0 {
            *outage -= 1;
            return Err(unreachable());
        }
        let mut inner = self.world.step(self.actor, is_decisive);
        (self.actor, key).hash(&mut inner.trace);
        inner.mark("storage call");
        let is_chosen = self.world.setup.crash_at == Some(inner.calls);
        inner.calls += 1;
        let odds = inner.fault_odds * if is_decisive { 5.0 } else { 1.0 };
        let is_faulty = is_chosen || inner.dice.random_bool(odds);
        if is_faulty {
            *outage = if is_chosen {
                u64::MAX
            } else {
                *[0, 0, 1, 3, u64::MAX].choose(&mut inner.dice).unwrap()
            };
            inner.mark(if *outage == u64::MAX { "crash" } else { "failed request" });
        }
        Ok((inner, is_faulty))
    }

    fn read<T>(&self, key: &str, read: impl FnOnce(&MemoryStore) -> Result<T>) -> Result<T> {
        if self.begin(key, false)?.1 { Err(unreachable()) } else { read(&self.world.memory) }
    }

    fn write(&self, key: &str, late: &'static str, effect: Effect) -> Result<()> {
        let (mut inner, is_faulty) = self.begin(key, late != "late put")?;
        if self.world.setup.hounds_the_run
            && self.actor == RUN
            && late == "late create"
            && inner.dice.random_bool(0.4)
        {
            *self.outage.lock() = 1;
            return effect(&self.world.memory).and(Err(unreachable()));
        }
        match is_faulty.then(|| inner.dice.random_range(0..4)) {
            None => return effect(&self.world.memory),
            Some(0) => {}
            Some(1) => {
                inner.mark(late);
                let due = inner.calls + inner.dice.random_range(1..20u64).pow(2);
                inner.late.push((due, effect));
            }
            Some(_) => {
                inner.mark("lost reply");
                let _ = effect(&self.world.memory);
            }
        }
        // A retry that meets its own write, and S3 while another write is in flight, both say this.
        let says_exists = late == "late create" && inner.dice.random_bool(0.5);
        Err(if says_exists {
            Error::new(ErrorKind::Exists, key, "already exists")
        } else {
            unreachable()
        })
    }
}

fn unreachable() -> Error {
    Error::new(ErrorKind::Unreachable, "the store", "no answer")
}

impl Store for Process {
    fn location(&self) -> &Location {
        self.world.memory.location()
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.read(key, |memory| memory.get(key))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.read(key, |memory| memory.get_range(key, range))
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        self.read(key, |memory| memory.stat(key))
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        let owned = key.to_owned();
        self.write(key, "late put", Box::new(move |memory| memory.put(&owned, parts.clone())))
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        let owned = key.to_owned();
        self.write(key, "late create", Box::new(move |memory| memory.create(&owned, bytes.clone())))
    }

    fn delete(&self, key: &str) -> Result<()> {
        let owned = key.to_owned();
        self.write(key, "late delete", Box::new(move |memory| memory.delete(&owned)))
    }

    /// In two pages, so that a listing is no snapshot.
    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let page = |after: &str| {
            let mut objects = Vec::new();
            self.read(prefix, |memory| {
                memory.list(prefix, after, &mut |object| objects.push(object))
            })
            .map(|()| objects)
        };
        let mut objects = page(after)?;
        if objects.len() > 3 {
            objects.truncate(objects.len() / 2);
            objects.extend(page(&objects[objects.len() - 1].key)?);
        }
        objects.into_iter().rev().for_each(visit);
        Ok(())
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(Vec::new())
    }

    fn abandon(&self, _upload: &Unfinished) -> Result<()> {
        Ok(())
    }

    fn requests(&self) -> Requests {
        Requests::default()
    }
}

impl Environment for Process {
    fn now(&self) -> Timestamp {
        self.world.lock().now + self.clock_error
    }

    fn sleep(&self, _duration: Duration) {}

    fn random(&self) -> u64 {
        self.world.lock().dice.random()
    }

    fn warn(&self, _message: &str) {}
}
