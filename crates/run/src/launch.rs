//! What the user and the scheduler have asked for.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tender_layouts::Layouts;
use tender_pool::{Deltas, Error, Name, Pool, Ref};
use tender_storage::Location;

/// The most nodes that a job may have. It keeps an entry that names every node's shelves far below
/// the journal's limit.
const NODES_MAX: u32 = 8192;

/// What to run, and where.
#[derive(Debug, Clone)]
pub struct Launch {
    pub name: Name,
    pub out: PathBuf,
    pub data: Vec<Data>,
    /// Whether `data` is staged even where it could be mounted.
    pub stage: bool,
    /// Whether each node gets the whole checkpoint, even with a folder of its own.
    pub restores_all: bool,
    pub command: Vec<OsString>,
    /// The process that is the job, if it is running already. Its command is then only recorded.
    pub inside: Option<u32>,
    /// Whether a save may return once its tensors are copied.
    pub defers_saves: bool,
    pub layouts: Layouts,
    pub deltas: Deltas,
    /// The `--keep` rules, which have been checked already.
    pub keep: Option<String>,
    pub keep_optimizer: Option<String>,
    pub start: Start,
    pub node: Node,
    /// How long to wait for the other nodes to appear.
    pub join_timeout: Duration,
    /// How long after a signal Tender must be gone.
    pub grace: Option<Duration>,
    /// The longest that a change to the job's other output waits to be stored. Zero leaves it to the end.
    pub output_every: Duration,
    pub accelerators: Accelerators,
    /// The folder that holds this machine's spools.
    pub spools: PathBuf,
    /// The most bytes that may wait in the spool. By default, half of the disk's free space.
    pub spool_cap: Option<u64>,
}

/// One `--data` argument: `REF:PATH`, or `POOL#REF:PATH`.
#[derive(Debug, Clone)]
pub struct Data {
    pool: Option<Location>,
    pub(crate) reference: Ref,
    pub(crate) path: String,
}

impl FromStr for Data {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A name may hold a `#` too, but begins in none of these ways.
        let is_pool = |start: &str| {
            ["/", "./", "../", "~/"].iter().any(|mark| start.starts_with(mark))
                || start.split_once(':').is_some_and(|(_, rest)| rest.starts_with("//"))
        };
        let (pool, text) = match text.split_once('#').filter(|(start, _)| is_pool(start.trim())) {
            Some((pool, rest)) => {
                let here = std::env::current_dir().unwrap_or_default();
                (
                    Some(Location::parse(pool.trim(), &here).map_err(|error| error.to_string())?),
                    rest,
                )
            }
            None => (None, text),
        };
        let (reference, path) = (Ref::split(text).filter(|(_, path)| !path.trim().is_empty() && !path.starts_with("//")))
            .ok_or("write a stored version and the folder that the job reads it from, as in fineweb@3:data/, or s3://team/pool#fineweb@3:data/ for another pool's")?;
        Ok(Self {
            pool,
            reference: reference.parse().map_err(|error: Error| error.to_string())?,
            path: path.into(),
        })
    }
}

impl Data {
    /// Where the input's pool is, unless that is the run's own.
    pub(crate) fn other_pool(&self, own: &Pool) -> Option<&Location> {
        self.pool.as_ref().filter(|pool| *pool != own.location())
    }

    /// The folder that the input is shown at. It expands a `~`, which a shell leaves as it is after
    /// the colon.
    pub(crate) fn folder(&self) -> tender_pool::Result<PathBuf> {
        tender_mount::MountPoint::locate(&tender_storage::from_home(self.path.as_ref()))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Accelerators {
    /// The number of accelerators on all nodes together.
    pub count: Option<u32>,
    pub model: Option<String>,
    /// The price of one accelerator for an hour, in dollars, as a decimal.
    pub price: Option<String>,
}

/// Where to go on from. By default that is the run's newest checkpoint.
#[derive(Debug, Clone, Default)]
pub struct Start {
    pub from: Option<Ref>,
    pub fresh: bool,
    /// Whether to go on even if the run has finished.
    pub again: bool,
    /// Whether to go on even if the run is someone else's.
    pub take_over: bool,
}

/// One of the `tender run` processes of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub index: u32,
    pub count: u32,
}

impl FromStr for Node {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('/').and_then(|(index, count)| Self::new(index, count));
        parsed.ok_or_else(|| format!("write this node's number, from 0, and the count of nodes, up to {NODES_MAX}: the first of four is 0/4"))
    }
}

impl Node {
    pub(crate) const ALONE: Self = Self { index: 0, count: 1 };

    fn new(index: &str, count: &str) -> Option<Self> {
        let (index, count) = (index.trim().parse().ok()?, count.trim().parse().ok()?);
        (index < count && count <= NODES_MAX).then_some(Self { index, count })
    }

    /// This node's index and count, from the variables of the innermost launcher that has started
    /// this process.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        /// The end of ordinary step ids. Slurm's own steps, such as a batch script and an
        /// interactive shell, have the highest ids.
        const STEPS_END: u32 = 0xffff_fff0;
        let is_worker = variable("TORCHELASTIC_RUN_ID").or(variable("LOCAL_RANK")).is_some();
        // A batch script has the whole allocation's variables, and runs once.
        let is_task = match variable("SLURM_STEP_ID") {
            Some(step) => step.parse().is_ok_and(|step: u32| step < STEPS_END),
            None => variable("ENVIRONMENT").is_none_or(|kind| kind != "BATCH"),
        };
        let sources = [
            (is_worker, "RANK", "WORLD_SIZE"),
            (true, "GROUP_RANK", "GROUP_WORLD_SIZE"),
            (true, "PET_NODE_RANK", "PET_NNODES"),
            (is_task, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
            (is_task, "SLURM_PROCID", "SLURM_NTASKS"),
            (is_task, "SLURM_NODEID", "SLURM_NNODES"),
            (is_task, "SLURM_NODEID", "SLURM_JOB_NUM_NODES"),
            (true, "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
            (true, "NODE_RANK", "NNODES"),
        ];
        let mut applying = sources.into_iter().filter(|(applies, ..)| *applies);
        applying
            .find_map(|(_, index, count)| Self::new(&variable(index)?, &variable(count)?))
            .unwrap_or(Self::ALONE)
    }
}

/// The scheduler's name for this job, which all its nodes and restarts share.
pub(crate) fn job_name() -> Option<String> {
    ["TENDER_JOB", "SKYPILOT_TASK_ID", "SLURM_JOB_ID"].into_iter().find_map(variable)
}

/// Whether this launch is a restart of `job`. A Slurm allocation may see many launches by hand, so
/// there only a requeue is a restart.
pub(crate) fn is_restart_of(job: &str) -> bool {
    let is_requeued = variable("SLURM_RESTART_COUNT").is_some_and(|count| count != "0");
    job_name()
        .is_some_and(|own| own == job && (is_requeued || variable("SLURM_JOB_ID") != Some(own)))
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_names_another_pool_only_before_a_hash_and_in_a_form_that_no_name_has() {
        let read = |text: &str| {
            let Data { pool, reference, path } = text.parse().unwrap();
            format!("{}|{reference}|{path}", pool.map(|pool| pool.to_string()).unwrap_or_default())
        };
        assert_eq!(
            read("s3://b/p?endpoint=http://h:9#set@3:data/#1"),
            "s3://b/p?endpoint=http://h:9|set@3|data/#1"
        );
        assert_eq!(read("/lustre/pool#c#/code:data"), "/lustre/pool|c#/code|data");
        assert_eq!(read("c#/code:data"), "|c#/code|data");
        assert_eq!(read("set:/data/#1"), "|set|/data/#1");
        assert!(
            "s3://b/p/set:data".parse::<Data>().unwrap_err().contains("s3://team/pool#fineweb")
        );
    }

    #[test]
    fn the_innermost_launcher_says_which_node_this_is() {
        let batch = "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NODEID=0 SLURM_NTASKS=4 SLURM_NNODES=4";
        let task = format!("SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 {batch}");
        for (variables, expected) in [
            (batch, "0/1"),
            ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=4", "0/1"),
            (&task, "1/2"),
            (
                &format!(
                    "TORCHELASTIC_RUN_ID=x RANK=9 WORLD_SIZE=16 GROUP_RANK=1 GROUP_WORLD_SIZE=2 {task}"
                ),
                "9/16",
            ),
            ("PET_NODE_RANK=2 PET_NNODES=3 RANK=2 WORLD_SIZE=24", "2/3"),
            ("PET_NODE_RANK=0 PET_NNODES=1:4", "0/1"),
            ("SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2", "1/2"),
            ("RANK=0 WORLD_SIZE=8", "0/1"),
        ] {
            let variable = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            assert_eq!(Ok(Node::from_variables(variable)), expected.parse(), "{variables}");
        }
    }
}
