//! `tender cat`: write one file of a version to stdout.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use tender_pool::{Entry, Error, Reader, Ref, Version};

use crate::context::Context;

#[derive(clap::Args)]
pub(crate) struct Cat {
    /// A ref, or REF:PATH
    #[arg(value_name = "REF", value_parser = ref_and_path)]
    reference: (Ref, Option<PathBuf>),
    /// The file's path in the version [default: its only file]
    path: Option<PathBuf>,
}

fn ref_and_path(text: &str) -> Result<(Ref, Option<PathBuf>), Error> {
    let (reference, path) =
        Ref::split(text).map_or((text, None), |(reference, path)| (reference, Some(path.into())));
    Ok((reference.parse()?, path))
}

impl Cat {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open_to_read()?;
        let version = pool.state().resolve(&self.reference.0)?;
        let pool = pool.reading(&version);
        let entry = match self.path.or(self.reference.1) {
            Some(path) => pool.find(&version, path.as_os_str().as_bytes())?,
            None => only_file(&pool, &version)?,
        };
        let (mut out, mut written) = (io::stdout().lock(), Ok(()));
        let read = tender_client::reading(&pool.pool(), &version, false, || {
            Ok(pool.read_file(&version, &entry, |bytes| {
                written = out.write_all(bytes);
                written.as_ref().copied().map_err(|_| Error::Cancelled)
            })?)
        });
        written.and_then(|()| out.flush())?;
        read
    }
}

fn only_file(pool: &Reader, version: &Version) -> Result<Entry> {
    let mut files = pool
        .entries(version)
        .filter(|entry| entry.as_ref().map_or(true, |entry| entry.file().is_some()));
    match (version.files == 1).then(|| files.next()).flatten() {
        Some(entry) => Ok(entry?),
        None => bail!(
            "{version} has {} files, so name one; `tender files {version}` lists them",
            version.files
        ),
    }
}
