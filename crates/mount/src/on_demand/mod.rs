//! Stored files among local ones, fetched only as they are read.
//!
//! Each is a link to a mount of its own, so its folder stays an ordinary one that the job can write
//! in, rename and delete. Opening one to write puts a real file in the link's place, and answers
//! `ESTALE`. The kernel then looks the path up again, and the job gets that file.

mod kernel;
mod links;
mod stand_ins;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use parking_lot::{Mutex, RwLock};
use tempfile::NamedTempFile;
use tender_pool::{
    Entry, Error, ON_DEMAND_MARK, PartialCopy, PathContext, Reader, Result, Scratch, Version,
    on_demand_target,
};
use tender_storage::ErrorKind;

pub use self::links::clear_dead_links;
use self::links::links_below;
pub use self::stand_ins::StandIn;
use crate::session::Mounted;
use crate::table::SUBTYPE;

/// How often to look for files that the job has deleted, whose space its next save may need.
const RELEASE_EVERY: Duration = Duration::from_millis(500);
const RELEASED_BYTES_MIN: u64 = 4 << 20;
/// How many times a failed read is tried again. Each try is retried for a while by itself. A job
/// that fails here loses more than these minutes.
const RETRIES: usize = 9;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const COPY_BYTES: u64 = 8 << 20;

pub struct OnDemand {
    files: Arc<LinkedFiles>,
    scratch: Arc<Scratch>,
    mounted: Mounted,
}

struct LinkedFiles {
    mount: PathBuf,
    /// The folders below which links may be.
    roots: Mutex<Vec<PathBuf>>,
    /// The linked files. A file's name in the mount is its index here.
    all: RwLock<Vec<Arc<Linked>>>,
    has_been_opened: AtomicBool,
}

struct Linked {
    version: Arc<Version>,
    entry: Entry,
    reader: Reader,
    copy: PartialCopy,
    /// Where the file's link was made.
    place: PathBuf,
    target: PathBuf,
    /// Held while the file's links are replaced.
    replacing: Mutex<()>,
}

impl OnDemand {
    /// Makes the mount. What is read takes space on the disk of `out`. The error is why this does
    /// not work here.
    pub fn mount(out: &Path) -> io::Result<Self> {
        let scratch = Scratch::in_folder(out).map_err(io::Error::other)?;
        let (mut folder, owner) = (tempfile::Builder::new(), format!("{}-", std::process::id()));
        let folder = folder
            .prefix(&owner)
            .suffix(ON_DEMAND_MARK)
            .tempdir_in(std::env::temp_dir().canonicalize()?)?;
        let (mount, roots) = (folder.path().into(), vec![out.into()].into());
        let files = Arc::new(LinkedFiles {
            mount,
            roots,
            all: RwLock::default(),
            has_been_opened: false.into(),
        });
        let source = format!("{SUBTYPE}:on-demand");
        let mounted = Mounted::new(kernel::OnDemandMount(files.clone()), folder.path(), source)?;
        let on_demand = Self { files: files.clone(), scratch, mounted };
        let (_, files) = (folder.keep(), Arc::downgrade(&files));
        std::thread::Builder::new().spawn(move || release_deleted(&files))?;
        Ok(on_demand)
    }

    /// Shows a stored file at `place`, where nothing is. See [`PartialCopy`] for the two readers.
    pub fn link(
        &self,
        (version, entry): (&Arc<Version>, &Entry),
        (glancing, streaming): (&Reader, &Reader),
        place: &Path,
    ) -> Result<()> {
        let content = entry.as_file(version)?.clone();
        let copy =
            PartialCopy::new(content, glancing.clone(), streaming.clone(), self.scratch.clone());
        let (mut all, mut roots) = (self.files.all.write(), self.files.roots.lock());
        if all.last().is_none_or(|last| last.place.parent() != place.parent()) {
            let folder = place.parent().unwrap_or(place).canonicalize().at(place)?;
            if !roots.iter().any(|root| folder.starts_with(root)) {
                roots.push(folder);
            }
        }
        let target = self.files.mount.join(all.len().to_string());
        std::os::unix::fs::symlink(&target, place).at(place)?;
        all.push(Arc::new(Linked {
            version: version.clone(),
            entry: entry.clone(),
            reader: glancing.clone(),
            copy,
            place: place.into(),
            target,
            replacing: Mutex::default(),
        }));
        Ok(())
    }

    /// Whether the job has opened any of the linked files.
    pub fn has_been_opened(&self) -> bool {
        self.files.has_been_opened.load(Relaxed)
    }

    /// Puts a real file in the place of each of these links.
    pub fn make_real_where(&self, is_chosen: impl Fn(&Path) -> bool) -> io::Result<()> {
        let all = self.files.all.read().clone();
        for (link, target) in self.files.links().into_iter().filter(|(link, _)| is_chosen(link)) {
            all.iter()
                .filter(|file| file.target == target)
                .try_for_each(|file| file.copy_to(&link))?;
        }
        Ok(())
    }

    /// Puts an empty file in the place of each link. A trainer fails on an empty file, where it
    /// would pass over a link that it cannot follow.
    pub fn replace_links(&self) -> io::Result<Vec<StandIn>> {
        let all = self.files.all.read().clone();
        let file_of = |target: &Path| all.get(target.file_name()?.to_str()?.parse::<usize>().ok()?);
        let links = self.files.links().into_iter();
        links.filter_map(|(link, target)| Some(StandIn::at(link, file_of(&target)?))).collect()
    }

    /// The room that all of the files would take.
    pub fn linked_bytes(&self) -> u64 {
        self.files.all.read().iter().map(|file| file.size()).sum()
    }

    /// Where the links lead.
    pub fn mount_point(&self) -> &Path {
        &self.files.mount
    }

    /// Removes the links, and the mount.
    pub fn withdraw(&self) {
        for (link, _) in self.files.links() {
            let _ = fs::remove_file(link);
        }
        self.mounted.unmount();
        let _ = fs::remove_dir(&self.files.mount);
    }
}

impl Drop for OnDemand {
    fn drop(&mut self) {
        self.withdraw();
    }
}

fn release_deleted(files: &Weak<LinkedFiles>) {
    while let Some(all) = files.upgrade().map(|files| files.all.read().clone()) {
        for file in all.into_iter().filter(|file| file.copy.held_bytes() >= RELEASED_BYTES_MIN) {
            if on_demand_target(&file.place).is_none() {
                file.copy.release();
            }
        }
        std::thread::sleep(RELEASE_EVERY);
    }
}

impl LinkedFiles {
    /// Each link to this mount, wherever the job has moved or copied it, with its target.
    fn links(&self) -> Vec<(PathBuf, PathBuf)> {
        let roots = self.roots.lock().clone();
        let all = roots.iter().flat_map(|root| links_below(root));
        all.filter(|(_, target)| target.starts_with(&self.mount)).collect()
    }

    /// Puts a real file in the place of each link to this one.
    fn make_real(&self, file: &Linked, is_to_be_emptied: bool) -> io::Result<()> {
        let _turn = file.replacing.lock();
        let mut links = self.links();
        links.retain(|(_, target)| *target == file.target);
        match &links[..] {
            [(link, _)] if is_to_be_emptied => _ = file.blank_beside(link)?.persist(link)?,
            // With several links, it is unknown which of them is being opened.
            _ => links.iter().try_for_each(|(link, _)| file.copy_to(link))?,
        }
        file.copy.release();
        Ok(())
    }
}

impl Linked {
    fn blank_beside(&self, link: &Path) -> io::Result<NamedTempFile> {
        let blank =
            tempfile::Builder::new().suffix(".tmp").tempfile_in(link.parent().unwrap_or(link))?;
        blank.as_file().set_permissions(Permissions::from_mode(self.entry.mode))?;
        Ok(blank)
    }

    fn size(&self) -> u64 {
        self.entry.file().map_or(0, |file| file.size)
    }

    fn set_stored_time(&self, file: &fs::File) -> io::Result<()> {
        let time = self.entry.modified.timestamp().and_then(|time| time.try_into().ok());
        time.map_or(Ok(()), |time| file.set_modified(time))
    }

    /// The whole file as a restore would have left it, under a temporary name.
    fn copy_beside(&self, link: &Path, is_cancelled: &AtomicBool) -> io::Result<NamedTempFile> {
        let mut real = self.blank_beside(link)?;
        for offset in (0..self.size()).step_by(COPY_BYTES as usize) {
            if is_cancelled.load(Relaxed) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            real.write_all(&self.read(offset, COPY_BYTES)?)?;
        }
        self.set_stored_time(real.as_file())?;
        Ok(real)
    }

    /// Replaces a link with the whole file.
    fn copy_to(&self, link: &Path) -> io::Result<()> {
        Ok(self.copy_beside(link, &false.into())?.persist(link).map(drop)?)
    }

    /// Reads part of the file. The job sees only an I/O error, so the cause goes to the user.
    fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let is_passing = |error: &Error| error.storage_kind() == Some(ErrorKind::Unreachable);
        let backoff = ConstantBuilder::new().with_delay(RETRY_PAUSE).with_max_times(RETRIES);
        let read = (|| self.copy.read(offset, length)).retry(backoff).when(is_passing).call();
        self.reader.naming(&self.version, &self.entry.path, read).map_err(|error| {
            let next_step = match error {
                Error::DamagedFiles { .. } => {
                    format!("; or `tender rm {}` to go on without it", self.version)
                }
                _ => String::new(),
            };
            self.reader.warn(&format!(
                "{} could not be fetched: {error}{next_step}",
                self.place.display()
            ));
            rustix::io::Errno::IO.into()
        })
    }
}
