//! A copy of the journal's fold in the cache, by which cached data is found while the pool is down.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use tender_codec::Hash;
use tender_storage::{ErrorKind, Location, Store};

use crate::journal::{SUMMARIES, pack_summary, unpack_summary};
use crate::{Error, Options, Pool, Result, State};

fn path_of(location: &Location, options: &Options) -> Option<PathBuf> {
    let name = Hash::of(location.to_string().as_bytes());
    Some(options.cache.as_ref()?.join(format!("states/{SUMMARIES}{name:.32}")))
}

impl Pool {
    /// Opens a pool to read from. If it is out of reach, it is taken to be as this machine last cached it.
    pub fn open_to_read(store: Arc<dyn Store>, options: Options) -> Result<Self> {
        let error = match Self::open(store.clone(), options.clone()) {
            Err(error) => error,
            opened => return opened,
        };
        let is_down = error.storage_kind() == Some(ErrorKind::Unreachable)
            || matches!(error, Error::NoPool(_)) && store.location().folder().is_some();
        let remembered = path_of(store.location(), &options).filter(|_| is_down).and_then(|path| {
            unpack_summary::<Arc<State>>(fs::read(path).ok()?.get(size_of::<Hash>()..)?)
        });
        let Some(state) = remembered else { return Err(error) };
        let pool = Self::unread(store, options);
        pool.folded().state = state;
        pool.warn(&format!(
            "{} is out of reach, so only what is cached can be read, and newer versions are unknown",
            pool.location()
        ));
        Ok(pool)
    }

    /// Saves the pool's state in the cache. The file starts with the hash of the last entry folded.
    pub(super) fn remember_state(&self) -> Option<()> {
        let (path, state) = (path_of(self.location(), self.options())?, self.state());
        let mut head = Hash::default();
        let _ = File::open(&path).and_then(|mut file| file.read_exact(&mut head.0));
        if head == state.head_hash {
            return None;
        }
        let bytes = [vec![state.head_hash.0.to_vec().into()], pack_summary(&state)?].concat();
        let draft = path.with_extension(format!("{:x}", self.options().environment.random()));
        fs::create_dir_all(path.parent()?).ok()?;
        let written = fs::write(&draft, bytes.concat()).and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| _ = fs::remove_file(&draft)).ok()
    }
}
