//! The job's output folder: where it is, what in it is left alone, and how what is there is stored.

use std::fs::{self, File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tender_layouts::{Candidate, Form, Layouts, Secrecy};
use tender_pool::{Deltas, Error, LocalFile, Pool, Result};

/// The name prefix of the folder by which nodes find out whether they share an output folder.
pub const KEEPER_MARK: &str = ".tender-keeper-";

pub struct Site {
    /// The output folder's path, with no symbolic link above it.
    pub out: PathBuf,
    pub layouts: Layouts,
    pub deltas: Deltas,
    /// Tender's own folders: the pool, the cache, the spools and the folders of `--data`.
    own: Vec<PathBuf>,
}

/// A lock on an output folder, which writes nothing in it.
pub struct Claim {
    _folder: Option<File>,
}

/// Whether a file or folder holds keys, by its own name, and by its content where that leaves a
/// doubt. A link is judged by what it leads to.
pub(crate) fn holds_keys(local: &Path, is_folder: bool) -> bool {
    let parent = local.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    let name = local.file_name().unwrap_or_default().to_string_lossy();
    Secrecy::of(&parent, &name, is_folder).holds_keys(|| {
        if !local.is_file() {
            return Ok(Box::new(Vec::new()));
        }
        Ok(Box::new(LocalFile::open(&local.canonicalize()?)?))
    })
}

impl Site {
    pub fn new(out: PathBuf, layouts: Layouts, deltas: Deltas, pool: &Pool, spools: &Path) -> Self {
        let own = [pool.location().folder(), pool.options().cache.as_deref(), Some(spools)];
        let own = own.into_iter().flatten().map(|path| path.canonicalize().unwrap_or(path.into()));
        Self { out, layouts, deltas, own: own.collect() }
    }

    pub fn apart_from(mut self, data: impl IntoIterator<Item = PathBuf>) -> Self {
        self.own.extend(data);
        self
    }

    /// A site that is only read.
    pub fn bare(out: PathBuf, layouts: Layouts) -> Self {
        Self { out, layouts, deltas: Deltas::default(), own: Vec::new() }
    }

    /// Whether a path in the output folder is neither watched nor stored.
    pub fn excludes(&self, path: &Path, is_folder: bool) -> bool {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_own = || {
            [".tender-partial", ".tender-spool", ".tender-aside"]
                .iter()
                .any(|end| name.ends_with(end.as_bytes()))
                || name.starts_with(KEEPER_MARK.as_bytes())
                || self.own.iter().any(|own| own == path)
        };
        let is_environment =
            || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| path.join(mark).exists());
        name.ends_with(tender_pool::STAGED_MARK.as_bytes())
            || name == b".git"
            || holds_keys(path, is_folder)
            || is_folder && (is_own() || is_environment())
    }

    /// Where a link in the output folder leads, if that is a folder elsewhere which the job may be
    /// saving into.
    pub fn linked_folder(&self, link: &Path) -> Option<PathBuf> {
        let target = link.canonicalize().ok()?;
        let is_related = |other: &PathBuf| target.starts_with(other) || other.starts_with(&target);
        let is_ours = is_related(&self.out) || self.own.iter().any(|own| target.starts_with(own));
        Some(target.clone())
            .filter(|_| !is_ours && target.is_dir() && !self.excludes(&target, true))
    }

    /// The link that a path in the output folder is reached by, if any: the path itself, or a
    /// folder above it.
    pub fn link_above(&self, path: &str) -> Option<PathBuf> {
        let local = self.out.join(path);
        let inside = local.ancestors().take_while(|above| *above != self.out);
        inside
            .filter(|above| above.is_symlink() && (*above != local || above.is_dir()))
            .last()
            .map(Into::into)
    }

    /// Whether a file is watched as part of the job's saves, though it is not named like a checkpoint.
    pub fn is_loose(&self, candidate: &Candidate) -> bool {
        candidate.form == Form::File && self.layouts.saved_file(&candidate.path).is_none()
    }

    pub fn check_outside_own_folders(&self) -> Result<()> {
        if self.own.iter().any(|own| self.out.starts_with(own)) {
            let out = self.out.display();
            return Err(Error::Refused(format!(
                "{out} is inside the pool, the cache or the spool; choose another --out"
            )));
        }
        Ok(())
    }

    pub fn claim(&self) -> Result<Claim> {
        let folder = File::open(&self.out).ok();
        if folder
            .as_ref()
            .is_some_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
        {
            let out = self.out.display();
            return Err(Error::Refused(format!(
                "another job is already running in {out}; stop that first, or choose another --out"
            )));
        }
        Ok(Claim { _folder: folder })
    }

    /// Whether `folder` is on the same local disk as the output folder.
    pub fn shares_a_disk_with(&self, folder: &Path) -> bool {
        /// The magic numbers of NFS, Lustre, CephFS, GPFS, BeeGFS, WekaFS, SMB and FUSE, which may
        /// outlive this machine.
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
        device(folder) == device(&self.out)
            && rustix::fs::statfs(folder).is_ok_and(|disk| !REMOTE.contains(&(disk.f_type as u32)))
    }
}
