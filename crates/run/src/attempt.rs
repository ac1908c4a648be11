//! One attempt of a run, from the restore to the last report.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGINT;
use tender_pool::{Attempt, Error, Outcome, PathContext, Pool, Report, Result};
use tender_storage::Requests;

use crate::backlog::Backlog;
use crate::capture::Capturer;
use crate::events::{Events, Hint};
use crate::finish::{Brake, Finish};
use crate::job::{Exit, Job, Signals};
use crate::output::Exclusions;
use crate::processes::{Process, give_way};
use crate::resume::{Resume, Resumed};
use crate::spool::{Claim, Record, Spool};
use crate::store::Storer;
use crate::watch::Watcher;
use crate::{Launch, Observer, flush, list_some, probe};

#[derive(Debug)]
pub struct Ended {
    /// The job's exit status, or 128 and the signal that ended it.
    pub code: u8,
    /// Whether its newest checkpoint and its output are in the pool.
    pub is_stored: bool,
}

/// Runs the job to its end. An error means that the job was not started.
pub fn run(pool: &Pool, launch: &Launch, observer: &dyn Observer) -> Result<Ended> {
    launch.name.join(crate::output::OUTPUT)?;
    fs::create_dir_all(&launch.out).at(&launch.out)?;
    fs::create_dir_all(&launch.spools).at(&launch.spools)?;
    let out = &launch.out.canonicalize().at(&launch.out)?;
    let exclusions = &Exclusions::new(pool, &launch.spools);
    if exclusions.holds(out) {
        return Err(Error::Refused(format!(
            "{} is inside the pool, the cache or the spool; choose another --out",
            out.display()
        )));
    }
    warn_of_one_disk(pool, out, observer);
    let spool = take_spool(pool, launch, out, exclusions, observer)?;
    let Some(_claim) = Claim::on(out) else {
        spool.remove();
        return Err(Error::Refused(format!(
            "another job is already running in {}; stop that first, or choose another --out",
            out.display()
        )));
    };
    let uncounted = pool.requests();
    let started = Instant::now();
    let prepared = Resume { pool, run: &launch.name, out, exclusions, observer }.prepare();
    let begun = prepared
        .and_then(|resumed| Ok((begin(pool, launch, out, &spool, &resumed, started)?, resumed)));
    let ((record, storer), resumed) = match begun {
        Ok(begun) => begun,
        Err(error) => {
            spool.remove();
            return Err(error);
        }
    };
    let backlog = Arc::new(Backlog::new(spool.captures(), launch.spool_cap));
    Running { pool, launch, out, exclusions, observer, spool, record, backlog, uncounted }
        .supervise(storer, &resumed)
}

/// Locks this run's spool, having stored whatever earlier attempts left on this machine.
fn take_spool(
    pool: &Pool,
    launch: &Launch,
    out: &Path,
    exclusions: &Exclusions,
    observer: &dyn Observer,
) -> Result<Spool> {
    let busy = |by: String| {
        Error::Refused(format!(
            "{} is already running in {} ({by}); stop that first",
            launch.name,
            out.display()
        ))
    };
    let place = Spool::place(&launch.spools, pool, &launch.name, out);
    // Processes that were killed a moment ago may take a little while to go.
    let deadline = Instant::now() + Duration::from_secs(2);
    let spool = loop {
        let spool = Spool::lock(&place)?;
        let job = spool.as_ref().and_then(|spool| spool.record()?.job).filter(Process::is_alive);
        match (spool, job) {
            (Some(spool), None) => break spool,
            _ if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(50)),
            (_, Some(job)) => return Err(busy(format!("process {}", job.id))),
            (None, _) => return Err(busy("another `tender run` or `tender flush`".into())),
        }
    };
    if let Some(record) = &spool.record() {
        Finish { spool: &spool, record, exclusions, observer, brake: &Brake::default() }
            .take_over(pool, false)?;
    }
    spool.clear()?;
    flush(pool, &launch.spools, Some(&launch.name), observer)?;
    Ok(spool)
}

fn begin(
    pool: &Pool,
    launch: &Launch,
    out: &Path,
    spool: &Spool,
    resumed: &Resumed,
    started: Instant,
) -> Result<(Record, Storer)> {
    let restore_micros = started.elapsed().as_micros() as u64;
    spool.prepare(out)?;
    let (attempt, lease) = pool.start_attempt(Attempt {
        run: launch.name.clone(),
        number: 0,
        owner: pool.options().owner.clone(),
        started: pool.options().environment.now(),
        resumed_from: resumed.from.as_ref().map(ToString::to_string),
        accelerators: launch.accelerators,
        accelerator_price: launch.accelerator_price.clone(),
    })?;
    let record = Record {
        pool: pool.state().pool.clone(),
        location: pool.location().to_string(),
        run: attempt.run.clone(),
        attempt: attempt.number,
        lease: lease.id(),
        out: out.as_os_str().as_bytes().into(),
        job: None,
        restore_micros,
        report: None,
    };
    spool.write_record(&record)?;
    Ok((record, Storer { lease: Arc::new(lease), run: attempt.run }))
}

fn warn_of_one_disk(pool: &Pool, out: &Path, observer: &dyn Observer) {
    /// NFS, Lustre, CephFS, GPFS, BeeGFS, WekaFS, SMB and FUSE, which may outlive this machine.
    const REMOTE: [u32; 8] = [
        0x6969,
        0x0bd0_0bd0,
        0x00c3_6400,
        0x4750_4653,
        0x1983_0326,
        0x1803_1977,
        0xfe53_4d42,
        0x6573_5546,
    ];
    let device = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.dev());
    if let Some(folder) = pool.location().folder().filter(|folder| device(folder) == device(out))
        && rustix::fs::statfs(folder).is_ok_and(|disk| !REMOTE.contains(&(disk.f_type as u32)))
    {
        observer.warn(&format!(
            "the pool {} is on the same disk as {}, so losing this machine loses both; --pool takes a bucket or a shared folder",
            folder.display(),
            out.display()
        ));
    }
}

struct Running<'a> {
    pool: &'a Pool,
    launch: &'a Launch,
    out: &'a Path,
    exclusions: &'a Exclusions,
    observer: &'a dyn Observer,
    spool: Spool,
    record: Record,
    backlog: Arc<Backlog>,
    /// Requests that were made for earlier attempts.
    uncounted: Requests,
}

impl Running<'_> {
    fn supervise(self, mut storer: Storer, resumed: &Resumed) -> Result<Ended> {
        let (hint, hints) = mpsc::channel();
        let (watcher, events) = (self.watcher(resumed), Events::new(self.out, hint.clone()));
        let (job, mut signals) = match self.start() {
            Ok(started) => started,
            Err(error) => {
                // Adopted checkpoints are still in the output folder, for the next attempt.
                let _ = storer.lease.close_with(&self.report(Some(Outcome::Failed)));
                self.spool.remove();
                return Err(error);
            }
        };
        let mut record = Record { job: Process::of(job.id()), ..self.record.clone() };
        self.keep(&record);
        let (brake, lease) = (&Brake::default(), storer.lease.clone());
        let (exit, finished) = std::thread::scope(|scope| {
            let (this, (beating, ended)) = (&self, mpsc::channel::<()>());
            let storing = scope.spawn(move || {
                storer.work_through(
                    &this.backlog,
                    &this.spool.folder,
                    &|| this.report(None),
                    this.observer,
                );
                storer
            });
            scope.spawn(move || {
                while ended.recv_timeout(Duration::from_secs(60))
                    == Err(mpsc::RecvTimeoutError::Timeout)
                {
                    lease.keep_alive();
                }
            });
            give_way();
            let watching = scope.spawn(move || watcher.watch(events, hints));
            let exit = job.wait(&mut signals, || self.backlog.hurry());
            let _ = hint.send(Hint::JobEnded { succeeded: exit.outcome() == Outcome::Succeeded });
            let _ = watching.join();
            record.report = Some(self.report(Some(exit.outcome())));
            self.keep(&record);

            // From here an interrupt is for Tender. Other signals leave it to store while it can.
            signals.pending().for_each(drop);
            let handle = signals.handle();
            scope.spawn(move || {
                signals
                    .forever()
                    .filter(|origin| origin.signal == SIGINT)
                    .for_each(|_| brake.apply())
            });
            let shown = self.backlog.close().map(|(held, progress)| {
                let _ = brake.govern(progress.clone());
                self.observer.show(&format!("storing {}", held.label()), progress)
            });
            let storer = storing.join().map_err(|_| Error::Cancelled);
            drop((shown, beating));
            let finished = storer.and_then(|storer| self.finish(storer, &record, brake));
            handle.close();
            (exit, finished)
        });
        Ok(self.conclude(&exit, finished))
    }

    fn watcher(&self, resumed: &Resumed) -> Watcher<'_> {
        let capturer = Capturer::new(&self.pool.state(), &self.spool, &self.record);
        let mut watcher =
            Watcher::new(self.out, self.exclusions, self.observer, &self.backlog, capturer);
        resumed.adopted.iter().for_each(|found| watcher.adopt(found));
        watcher
    }

    fn start(&self) -> Result<(Job, Signals)> {
        let mut variables = probe::install(&self.spool.folder, self.out).unwrap_or_else(|error| {
            self.observer.warn(&format!("waits will not be measured: {error}"));
            Vec::new()
        });
        variables.push(("TENDER_RUN", self.launch.name.as_str().into()));
        variables.push(("TENDER_ATTEMPT", self.record.attempt.to_string().into()));
        let program = self.launch.command.first().cloned().unwrap_or_default();

        let refused = |error| {
            Error::Refused(format!(
                "{} could not be started: {error}; check the command after `--`",
                program.display()
            ))
        };
        Job::start(&self.launch.command, variables).map_err(refused)
    }

    fn keep(&self, record: &Record) {
        if let Err(error) = self.spool.write_record(record) {
            self.observer.warn(&error.to_string());
        }
    }

    fn report(&self, outcome: Option<Outcome>) -> Report {
        Report {
            run: self.record.run.clone(),
            attempt: self.record.attempt,
            time: self.pool.options().environment.now(),
            outcome,
            waits: probe::waits(
                &self.spool.folder,
                self.record.restore_micros,
                self.backlog.tally().captured > 0,
            ),
            requests: self.pool.requests() - self.uncounted,
        }
    }

    fn finish(&self, mut storer: Storer, record: &Record, brake: &Brake) -> Result<()> {
        let finish = Finish {
            spool: &self.spool,
            record,
            exclusions: self.exclusions,
            observer: self.observer,
            brake,
        };
        finish.store_checkpoints(&mut storer)?;
        finish.store_output(&mut storer)?;
        storer
            .lease
            .close_with(&self.report(record.report.as_ref().and_then(|report| report.outcome)))
    }

    fn conclude(self, exit: &Exit, finished: Result<()>) -> Ended {
        let tally = self.backlog.tally();
        if !tally.skipped.is_empty() {
            self.observer.warn(&format!("never stored: {}", list_some(&tally.skipped)));
        }
        let is_stored = finished.is_ok() && !tally.lost_newest;
        match finished {
            Ok(()) => self.spool.remove(),
            Err(error) => {
                let waiting = self
                    .spool
                    .held()
                    .into_iter()
                    .map(|held| held.label())
                    .chain(["the output".into()]);
                self.observer.warn(&format!("{error}"));
                self.observer.warn(&format!(
                    "not stored yet: {}; run `tender flush` on this machine",
                    list_some(waiting)
                ));
            }
        }
        Ended { code: exit.code, is_stored }
    }
}

impl Exit {
    fn outcome(&self) -> Outcome {
        match self {
            Self { was_signalled: true, .. } => Outcome::Interrupted,
            Self { code: 0, .. } => Outcome::Succeeded,
            _ => Outcome::Failed,
        }
    }
}
