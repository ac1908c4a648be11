//! Attempts as time held, time waited, saves made and bytes read.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tender_cost::{Account, AttemptUsage, Millis, RunUsage, Stuff, VersionRead};
use tender_pool::{Attempt, Checkpoint, JournalEntry, Name, Outcome, Report, VersionId};

use crate::{HeldVersion, Ledger};

/// The longest that an attempt can be, whatever a clock has said.
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Clock {
    number: u32,
    /// When the attempt began, by the clock of its node 0, which also dates its saves.
    began: Millis,
    folders: u32,
    pub(crate) inputs: Vec<VersionId>,
    pub(crate) saves: Vec<StoredCheckpoint>,
}

/// A checkpoint that was stored under its run's name. It may be gone since.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub number: u64,
    pub step: Option<u64>,
    /// How far into the job the checkpoint was written.
    pub into: Duration,
    /// The attempt's waits on storage and on saves, up to when the checkpoint was stored.
    pub data_wait: Duration,
    pub checkpoint_wait: Duration,
}

fn duration(micros: u64) -> Duration {
    Duration::from_micros(micros).min(LONGEST)
}

fn between(from: Millis, until: Millis) -> Duration {
    Duration::from_millis(until.saturating_sub(from).max(0) as u64).min(LONGEST)
}

impl Ledger {
    /// For each of a run's attempts, its number and its saves.
    pub fn saves_of(&self, run: u32) -> impl Iterator<Item = (u32, &[StoredCheckpoint])> {
        self.clocks[run as usize].iter().map(|clock| (clock.number, &clock.saves[..]))
    }

    pub(crate) fn open_run(&mut self, name: &Name) -> u32 {
        *self.index.runs.entry(name.to_string()).or_insert_with(|| {
            self.usage.runs.push(RunUsage { name: name.to_string(), ..RunUsage::default() });
            self.clocks.push(Vec::new());
            self.clocks.len() as u32 - 1
        })
    }

    /// The account of the run that wrote an entry. `None` if that run is not in this pool, since a
    /// job may write to others.
    pub(crate) fn account_of_run(&mut self, entry: &JournalEntry) -> Option<u32> {
        let run = self.run(entry.run.as_ref()?.as_str())?;
        Some(self.own_account(run, &entry.by))
    }

    fn own_account(&mut self, run: u32, owner: &str) -> u32 {
        let name = self.usage.runs[run as usize].name.clone();
        self.account(Account {
            name,
            kind: Some(Stuff::Checkpoint),
            owner: owner.into(),
            run: Some(run),
        })
    }

    pub(crate) fn start_attempt(&mut self, attempt: &Attempt, entry: &JournalEntry) {
        let (run, began) = (self.open_run(&attempt.run), entry.time.as_millisecond());
        let lead =
            duration(attempt.restore_micros) + between(attempt.started.as_millisecond(), began);
        attempt.origin().and_then(|origin| self.use_version(&origin));
        let readings = attempt.inputs.iter().map(|input| {
            self.use_version(&input.version).map_or(
                VersionRead { bytes: Some(0), source: u32::MAX, ..VersionRead::default() },
                reading_of,
            )
        });
        let usage = AttemptUsage {
            readings: readings.collect(),
            account: self.own_account(run, &attempt.owner),
            from: (self.time - lead.as_millis() as Millis).max(0),
            is_restart: attempt.asked_from.is_none() && !attempt.asked_fresh,
            nodes: attempt.nodes,
            accelerators: attempt.accelerators,
            model: attempt.accelerator_type.clone(),
            price: attempt
                .accelerator_price
                .as_ref()
                .and_then(|price| tender_cost::parse_usd(price).ok()),
            lead,
            ..AttemptUsage::default()
        };
        self.usage.runs[run as usize].attempts.push(usage);
        self.clocks[run as usize].push(Clock {
            number: attempt.number,
            began,
            folders: attempt.folders,
            saves: Vec::new(),
            inputs: attempt.inputs.iter().map(|input| input.version.clone()).collect(),
        });
    }

    pub(crate) fn report(&mut self, report: &Report) -> Option<()> {
        let run = self.run(report.run.as_str())? as usize;
        let at = self.clocks[run].iter().rposition(|clock| clock.number == report.attempt)?;
        self.clocks[run][at].inputs.clone().iter().for_each(|input| _ = self.use_version(input));
        let (attempt, waits) = (&mut self.usage.runs[run].attempts[at], report.waits);
        attempt.has_succeeded = report.outcome.map(|outcome| outcome == Outcome::Succeeded);
        [
            attempt.job,
            attempt.drain,
            attempt.data_wait,
            attempt.data_storage_wait,
            attempt.checkpoint_wait,
            attempt.restore_wait,
            attempt.avoided_wait,
        ] = [
            report.job_micros,
            waits.drain_micros,
            waits.data_micros,
            waits.data_storage_micros,
            waits.checkpoint_micros,
            waits.restore_micros,
            waits.avoided_micros,
        ]
        .map(|micros| micros.map(duration));
        attempt.staging = duration(
            report.reads.iter().map(|read| read.staging_micros).fold(0, u64::saturating_add),
        );
        attempt.fetched_bytes = report.fetched_bytes;
        for (reading, read) in attempt.readings.iter_mut().zip(&report.reads) {
            // Nodes that share an output folder are taken to share this one too.
            let copies = if read.staging_micros > 0 { self.clocks[run][at].folders } else { 0 };
            (reading.bytes, reading.staged_bytes) =
                (read.bytes, reading.size.saturating_mul(copies.into()));
        }
        Some(())
    }

    /// Records a read by a job that does not go through `--data`. How much it read is unknown.
    pub(crate) fn count_read(&mut self, run: Option<&Name>, known: HeldVersion) -> Option<()> {
        let run = self.run(run?.as_str())?;
        let readings = &mut self.usage.runs[run as usize].attempts.last_mut()?.readings;
        let is_new = readings.iter().all(|reading| reading.source != known.source);
        let is_shared = self.usage.accounts[known.account as usize].run.is_none();
        readings.extend((is_new && is_shared).then(|| reading_of(known)));
        Some(())
    }

    /// Counts a checkpoint for the attempt that wrote it, though a later attempt may have stored
    /// it.
    pub(crate) fn count_save(
        &mut self,
        run: &Name,
        (name, version): (&Name, u64),
        record: Option<&Checkpoint>,
        step: Option<u64>,
        bytes: u64,
    ) -> Option<()> {
        let number = self.run(run.as_str())? as usize;
        let usage = &mut self.usage.runs[number];
        usage.plain.push((self.time, bytes));
        let written = record?.written.map(|time| time.as_millisecond());
        let at = self.clocks[number]
            .iter()
            .rposition(|clock| written.is_none_or(|written| clock.began <= written))?;
        let attempt = &mut usage.attempts[at];
        attempt.saves.bytes = attempt.saves.bytes.saturating_add(bytes);
        // A second series is saved along with the first.
        if name == run {
            let into = written.map_or(between(attempt.from, self.time), |written| {
                between(self.clocks[number][at].began, written)
            });
            let into = into.saturating_sub(attempt.staging);
            self.clocks[number][at].saves.push(StoredCheckpoint {
                number: version,
                step,
                into,
                data_wait: attempt.data_storage_wait.unwrap_or_default(),
                checkpoint_wait: attempt.checkpoint_wait.unwrap_or_default(),
            });
            let saves = &mut attempt.saves;
            (saves.count, saves.last) = (saves.count.saturating_add(1), saves.last.max(into));
            saves.steps = step
                .map(|step| {
                    saves
                        .steps
                        .map_or((step, step), |(least, most)| (least.min(step), most.max(step)))
                })
                .or(saves.steps);
        }
        Some(())
    }
}

fn reading_of(known: HeldVersion) -> VersionRead {
    VersionRead { source: known.source, size: known.size, bytes: None, staged_bytes: 0 }
}
