//! What `/proc` tells about the job. Without `/proc`, no process is found.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::process::{Pid, getpriority_process, setpriority_process};
use serde::{Deserialize, Serialize};
use tender_checkpoints::{numbered_entries, written_by};

/// A thread this much nicer gets a tenth of a core that the job also wants.
const NICENESS: i32 = 10;
/// The name of a process that writes deferred saves. Not "tender", so that `pkill tender` passes it by.
pub(crate) const WRITER: &str = "save-writer";

/// A process, told apart from a later one with the same id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) id: u32,
    started: String,
}

impl Process {
    /// The process with this id, or `None` once it has ended.
    pub(crate) fn of(id: u32) -> Option<Self> {
        let fields = status_of(id).filter(|fields| !fields.starts_with(['Z', 'X']))?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Some(Self { id, started: format!("{} {}", boot.trim(), fields.split(' ').nth(19)?) })
    }

    /// This process, in words that [`Self::is_named_alive`] reads on any machine.
    pub(crate) fn own_name() -> Option<String> {
        let own = Self::of(fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()?)?;
        Some(format!("{} {} {}", own.id, namespace()?, own.started))
    }

    /// Whether the process named by [`Self::own_name`] is alive. `None` if it was on another
    /// machine, or in another container.
    pub(crate) fn is_named_alive(name: &str) -> Option<bool> {
        let own = Self::own_name()?;
        let place = |name: &str| Vec::from_iter(name.split(' ').skip(1).take(2).map(String::from));
        let [id, _, started] = Vec::from_iter(name.splitn(3, ' '))[..] else { return None };
        Some(Self { id: id.parse().ok()?, started: started.into() }.is_alive())
            .filter(|_| place(name) == place(&own))
    }

    pub(crate) fn is_alive(&self) -> bool {
        Self::of(self.id).as_ref() == Some(self)
    }
}

fn namespace() -> Option<String> {
    fs::read_link("/proc/self/ns/pid").ok()?.into_os_string().into_string().ok()
}

/// The fields of `/proc/ID/stat` after the command's name, from the state on.
fn status_of(id: u32) -> Option<String> {
    let status = fs::read(format!("/proc/{id}/stat")).ok()?;
    Some(String::from_utf8_lossy(&status).rsplit_once(") ")?.1.into())
}

/// A living process below Tender.
pub(crate) struct Descendant {
    pub(crate) id: u32,
    pub(crate) is_child: bool,
    /// Clock ticks of processor time.
    pub(crate) ticks: u64,
}

impl Descendant {
    pub(crate) fn label(&self) -> String {
        format!("{} (process {})", name_of(self.id), self.id)
    }
}

/// A process's short name, as `ps` shows it.
pub(crate) fn name_of(id: u32) -> String {
    fs::read_to_string(format!("/proc/{id}/comm")).unwrap_or_default().trim().into()
}

/// One of the numbers on a line of a process's status. `process` is an id or `self`.
fn status_number(process: &str, label: &str, at: usize) -> Option<u64> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix(label))?;
    numbers.split_whitespace().nth(at)?.parse().ok()
}

/// The effective user of a process, which is an id or `self`.
pub(crate) fn user_of(process: &str) -> Option<u32> {
    status_number(process, "Uid:", 1)?.try_into().ok()
}

/// The memory that a process has in use.
pub(crate) fn resident_kib(process: &str) -> Option<u64> {
    status_number(process, "VmRSS:", 0)
}

/// Tender's own parent, if that is the job.
static HOST: OnceLock<u32> = OnceLock::new();

pub(super) fn count_as_job(host: u32) {
    HOST.get_or_init(|| host);
}

pub(crate) fn descendants() -> Vec<Descendant> {
    below(std::process::id())
}

fn below(own: u32) -> Vec<Descendant> {
    // In a PID namespace that has kept the host's `/proc`, the ids there are of other processes.
    if fs::read_link("/proc/self")
        .is_ok_and(|own| own != Path::new(&std::process::id().to_string()))
    {
        return Vec::new();
    }
    let mut children = BTreeMap::<u32, Vec<Descendant>>::new();
    for (id, fields) in numbered_entries("/proc").filter_map(|id| Some((id, status_of(id)?))) {
        let field = |index| {
            fields.split(' ').nth(index).and_then(|field| field.parse::<u64>().ok()).unwrap_or(0)
        };
        let (parent, ticks) = (field(1) as u32, field(11) + field(12));
        // A process whose first thread has ended looks like a zombie, and has more than one thread.
        if !fields.starts_with(['Z', 'X']) || field(17) > 1 {
            children.entry(parent).or_default().push(Descendant {
                id,
                is_child: parent == own,
                ticks,
            });
        }
    }
    let mut found = children.remove(&own).unwrap_or_default();
    found.retain(|child| !is_writer(child.id) && child.id != std::process::id());
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.id).unwrap_or_default());
        next += 1;
    }
    found
}

/// Whether a process is a save writer. Once it has ended, and while it waits for the disk to let it
/// go, it has only its short name.
fn is_writer(id: u32) -> bool {
    let starts = |file| {
        fs::read(format!("/proc/{id}/{file}")).is_ok_and(|name| name.starts_with(WRITER.as_bytes()))
    };
    starts("comm") || starts("cmdline")
}

/// The inodes of the files under these folders that any process of the job has open or mapped to write.
pub(crate) fn written_by_job(roots: &[PathBuf]) -> BTreeSet<u64> {
    let others = HOST.get().map_or_else(descendants, |host| below(*host));
    written_by(others.into_iter().map(|other| other.id).chain(HOST.get().copied()), roots)
}

/// Makes the storer's threads, and all that they start, give way to the job. The main thread and the
/// one that reads file events keep their priority, since a capture must be prompt.
pub(crate) fn give_way(feeders: &BTreeSet<u32>) {
    let Ok(niceness) = getpriority_process(None) else { return };
    let is_prompt = |thread: &u32| {
        let name = fs::read_to_string(format!("/proc/self/task/{thread}/comm")).unwrap_or_default();
        *thread == std::process::id()
            || feeders.contains(thread)
            || ["notify", "feed", "fuser"].iter().any(|start| name.starts_with(start))
    };
    for thread in threads().into_iter().filter(|thread| !is_prompt(thread)) {
        let _ = setpriority_process(Pid::from_raw(thread as i32), niceness + NICENESS);
    }
}

pub(crate) fn threads() -> BTreeSet<u32> {
    numbered_entries("/proc/self/task").collect()
}
