//! Getting stored versions into the output folder, and moving what is in their way aside.

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tender_checkpoints::Site;
use tender_pool::{
    Error, PathContext, Pool, Progress, Reader, Restore, Result, Version, remove_tree,
};

use crate::observer::Observer;

/// The folder that files are restored through. Its suffix keeps it out of the output, should a
/// crash leave it behind.
pub(super) const STAGING: &str = ".restoring.tender-spool";

#[derive(Clone, Copy)]
pub(super) struct Fetcher<'a> {
    pub(super) pool: &'a Pool,
    pub(super) site: &'a Site,
    pub(super) observer: &'a dyn Observer,
    /// Whether other nodes restore to folders of their own at the same time.
    pub(super) is_one_of_many: bool,
}

impl Fetcher<'_> {
    /// Restores a version's one file to `local`. The file may have been stored under its twin's
    /// name, and `twin` may have it already.
    pub(super) fn get_file(
        &self,
        version: &Version,
        local: &Path,
        twin: Option<&PathBuf>,
    ) -> Result<()> {
        let staging = &local.with_file_name(STAGING);
        remove_tree(staging).at(staging)?;
        match twin {
            Some(twin) => fs::create_dir_all(staging)
                .and_then(|()| fs::copy(twin, staging.join("twin")))
                .map(drop)
                .at(twin)?,
            None => self.get(version, staging, Restore::default())?,
        }
        let file = fs::read_dir(staging).at(staging)?.flatten().next();
        let file = file.ok_or_else(|| Error::Refused(format!("{version} has no file")))?.path();
        fs::rename(file, local).and_then(|()| remove_tree(staging)).at(local)
    }

    /// Where a checkpoint goes in the output folder. The path comes from the pool, so it is trusted
    /// no more than a manifest's. It may pass through a link that was in the folder already, as the
    /// job's own saves would.
    pub(super) fn place_of(&self, version: &Version, path: &str) -> Result<PathBuf> {
        if path.is_empty()
            || !Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
        {
            let out = self.site.out.display();
            return Err(Error::Refused(format!(
                "{version} belongs at {path:?}, which leads out of {out}"
            )));
        }
        self.site.link_above(path).map_or(Ok(()), |link| self.open_link(&link))?;
        Ok(self.site.out.join(path))
    }

    /// Creates the folder that a link leads to. Wiped scratch space leaves a link that leads
    /// nowhere.
    pub(super) fn open_link(&self, link: &Path) -> Result<()> {
        fs::read_link(link)
            .and_then(|target| fs::create_dir_all(link.with_file_name(target)))
            .at(link)
    }

    pub(super) fn get(&self, version: &Version, folder: &Path, restore: Restore<'_>) -> Result<()> {
        let through_zone = self.is_one_of_many.then(|| self.pool.reading(version));
        self.get_by(through_zone.as_ref().unwrap_or(self.pool), version, folder, restore)
    }

    pub(super) fn get_by(
        &self,
        reader: &Reader,
        version: &Version,
        folder: &Path,
        restore: Restore<'_>,
    ) -> Result<()> {
        let progress = Arc::new(Progress::default());
        let _shown = self.observer.show(&format!("restoring {version}"), progress.clone());
        let got = reader.get(version, folder, &restore, &progress);
        got.map(drop).map_err(|error| cannot_restore(version, error))
    }

    /// Moves a path aside: to a folder beside the output, or inside it if it is a mount point, or
    /// inside the linked folder that has it.
    pub(super) fn move_aside(&self, path: &str, reason: &str, time: &str) -> Result<()> {
        let mut name = OsString::from(self.site.out.file_name().unwrap_or_default());
        name.push(".tender-aside");
        let (from, mut failure) = (self.site.out.join(path), Ok(()));
        let linked = self
            .site
            .link_above(path)
            .filter(|link| *link != from)
            .map(|link| link.join(".tender-aside"));
        for aside in [self.site.out.with_file_name(name), self.site.out.join(".tender-aside")]
            .into_iter()
            .chain(linked)
        {
            let to = aside.join(time).join(path);
            failure = tender_storage::create_private_folder(&aside)
                .and_then(|()| to.parent().map_or(Ok(()), fs::create_dir_all))
                .and_then(|()| fs::rename(&from, &to));
            if failure.is_ok() {
                self.observer.warn(&format!("moved {path} to {}: {reason}", to.display()));
                break;
            }
            to.ancestors()
                .skip(1)
                .take_while(|folder| folder.starts_with(&aside))
                .for_each(|folder| _ = fs::remove_dir(folder));
        }
        failure.at(&from)
    }
}

pub(crate) fn cannot_restore(version: &Version, error: Error) -> Error {
    match error {
        Error::Damaged(_) | Error::DamagedFiles { .. } => {
            Error::Damaged(format!("{error}; or `tender rm {version}` to go on without it"))
        }
        _ if error.storage_kind() == Some(tender_storage::ErrorKind::Archived) => {
            Error::Refused(format!(
                "{version} is archived; `tender thaw {version} --dry-run` says what a thaw would cost and take"
            ))
        }
        other => other,
    }
}
