//! Applying the rules to a run's own versions while it goes on. No failure here touches the job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tender_lifecycle::{Tending, Verb, overruns, take_back};
use tender_pool::{Error, Name, Pool, Progress, Result};

use super::brake::Brake;
use crate::observer::Observer;

/// How often to look for new commits. A look costs no request.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The longest pause between applying the rules. The trash expires, and versions age, between
/// checkpoints too.
const IDLE_MAX: Duration = Duration::from_secs(600);
/// How often to look at the buckets' lifecycle rules. A look costs two requests.
const BUCKETS_EVERY: Duration = Duration::from_secs(3600);

pub(crate) struct Upkeep<'a> {
    pool: &'a Pool,
    run: &'a Name,
    observer: &'a dyn Observer,
    tending: Tending,
    said: BTreeSet<String>,
    looked_at_buckets: Option<Instant>,
}

impl<'a> Upkeep<'a> {
    pub(crate) fn new(pool: &'a Pool, run: &'a Name, observer: &'a dyn Observer) -> Self {
        Self {
            pool,
            run,
            observer,
            tending: Tending::new(run.clone()),
            said: BTreeSet::new(),
            looked_at_buckets: None,
        }
    }

    /// Tends after each commit, until `stop` is dropped or the brake applied.
    pub(crate) fn work(&mut self, stop: &Receiver<()>, brake: &Brake) {
        let captures =
            |own: &Self| own.pool.state().runs.get(own.run).map(|run| run.captures.clone());
        let (mut seen, mut last) = (captures(self), Instant::now());
        while stop.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
            if self.looked_at_buckets.is_none_or(|then| then.elapsed() >= BUCKETS_EVERY) {
                self.look_at_buckets();
            }
            let now = captures(self);
            if now != seen || last.elapsed() >= IDLE_MAX {
                (seen, last) = (now, Instant::now());
                self.tend(brake);
            }
        }
    }

    /// Warns of dangerous bucket settings. Someone may add a lifecycle rule at any time.
    fn look_at_buckets(&mut self) {
        self.looked_at_buckets = Some(Instant::now());
        let buckets = self.pool.look_at_buckets();
        buckets.dangers.iter().for_each(|danger| self.warn_once(danger, danger));
        self.pool.record_buckets(&buckets);
    }

    pub(crate) fn tend(&mut self, brake: &Brake) {
        match brake.govern(Arc::default()).and_then(|progress| self.try_tend(&progress)) {
            Ok(()) | Err(Error::Cancelled) => {}
            Err(error) => {
                self.warn_once("failure", &format!("the rules are not applied for now: {error}"))
            }
        }
    }

    fn try_tend(&mut self, progress: &Progress) -> Result<()> {
        if self.looked_at_buckets.is_none() {
            self.look_at_buckets();
        }
        take_back_named(self.pool, self.run, self.observer)?;
        let (plan, done) = self.tending.tend(self.pool, progress)?;
        if done.is_delete_refused {
            self.observer.note("these keys may not delete, so what is pruned stays until a `tender tidy --apply` with keys that may");
        }
        for action in plan
            .actions
            .iter()
            .filter(|action| action.heading.verb == Verb::Prune && done.pruned > 0)
        {
            self.observer.note(&format!("pruned {} ({})", action.refs(), action.heading.rule));
        }
        done.replaced.iter().for_each(|replaced| self.observer.note(&replaced.to_string()));
        for (version, reason) in &plan.kept_whole {
            self.warn_once(reason, &format!("{version} is kept whole: {reason}"));
        }
        for warning in plan.doubts.iter().chain(&plan.warnings).chain(&done.warnings) {
            self.warn_once(warning, warning);
        }
        for overrun in overruns(self.pool, &plan.terms.settings, Some(self.run))? {
            if self.said.insert(format!("budget {}", overrun.prefix)) {
                self.observer.overrun(&overrun);
            }
        }
        Ok(())
    }

    fn warn_once(&mut self, topic: &str, message: &str) {
        if self.said.insert(topic.into()) {
            self.observer.warn(message);
        }
    }
}

/// Undeletes the pruned checkpoints that the job has since named, and tells the user.
pub(crate) fn take_back_named(pool: &Pool, run: &Name, observer: &dyn Observer) -> Result<()> {
    for version in take_back(pool, run)? {
        observer.note(&format!("took {version} back from the trash, since the job names it"));
    }
    Ok(())
}
