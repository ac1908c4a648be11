//! Finding the stored model that an adapter needs, so that no rule prunes it.

use std::io::Read;
use std::path::Path;

use tender_layouts::{ADAPTER_CONFIG, base_model_in};
use tender_pool::{Input, Kind, Pool, VersionId};

const CONFIG_BYTES_MAX: u64 = 1 << 20;
/// The most folders that are searched for an adapter. Each named adapter has its own.
const FOLDERS_MAX: usize = 64;

/// Finds an adapter in a folder or just inside it, or returns `None`. The inner option is the
/// adapter's base model, if the pool has that.
pub fn adapter_in(pool: &Pool, folder: &Path, inputs: &[Input]) -> Option<Option<VersionId>> {
    let inside =
        std::fs::read_dir(folder).ok()?.flatten().take(FOLDERS_MAX).map(|entry| entry.path());
    let file = [folder.into()].into_iter().chain(inside).find_map(|folder| {
        Some(folder.join(ADAPTER_CONFIG))
            .filter(|path| path.is_file())
            .and_then(|path| std::fs::File::open(path).ok())
    })?;
    let mut config = Vec::new();
    file.take(CONFIG_BYTES_MAX).read_to_end(&mut config).ok()?;
    Some(base_of(pool, &config, inputs))
}

/// An adapter's base model: the input or the version that this machine has in the folder that the
/// config names, or else the newest model or checkpoint whose name is the same, or ends the same.
pub fn base_of(pool: &Pool, config: &[u8], inputs: &[Input]) -> Option<VersionId> {
    let (named, state) = (base_model_in(config)?, pool.state());
    let named = named.trim_end_matches('/');
    // Only the folder above the path is resolved, since the path may be this process's own mount.
    let whole = std::path::absolute(named).ok();
    let whole =
        whole.and_then(|whole| Some(whole.parent()?.canonicalize().ok()?.join(whole.file_name()?)));
    if let Some(input) = inputs
        .iter()
        .find(|input| whole.as_ref().is_some_and(|whole| whole.starts_with(&input.path)))
    {
        return Some(input.version.clone());
    }
    let by_name = |is_it: &dyn Fn(&str) -> bool| {
        let newest = state
            .names
            .iter()
            .filter(|(name, _)| is_it(name.as_str()))
            .filter_map(|(_, history)| history.live().next_back());
        newest
            .max_by_key(|version| {
                (matches!(version.kind, Kind::Model | Kind::Checkpoint), version.time)
            })
            .cloned()
    };
    let found = pool.version_in(Path::new(named)).or_else(|| by_name(&|name| name == named));
    let found =
        found.or_else(|| by_name(&|name| name.rsplit('/').next() == named.rsplit('/').next()));
    found.map(|version| version.id())
}
