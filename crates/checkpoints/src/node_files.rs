//! The files that nodes saved at the same path as another node did, with other content.
//!
//! A checkpoint has one node's copy. The others are a version of `RUN/other-nodes`, under each node's
//! number, that is derived from the checkpoint and lasts as long as it does. Another such version
//! has the loose files that each node saved beside the checkpoint.

use std::sync::Arc;

use tender_pool::{Entry, Kind, Name, OUTPUT, Pool, Result, Stamp, State, Version};

/// The last part of `RUN/other-nodes`. It is also the folder of `RUN/output` that has the output of
/// the nodes that do not share node 0's.
pub const OTHER_NODES: &str = "other-nodes";

/// Where a version of `RUN/other-nodes` has a node's loose files, by their paths in its output folder.
pub fn loose_folder_of(node: u32) -> String {
    format!("{OUTPUT}/{node}")
}

/// What the nodes saved beside one checkpoint.
pub struct LooseFiles {
    pub version: Arc<Version>,
    /// Each file's node, path and stamp.
    pub files: Vec<(u32, String, Stamp)>,
}

impl LooseFiles {
    pub fn of(pool: &Pool, checkpoint: &Version) -> Result<Option<Self>> {
        let state = pool.state();
        for version in node_files_of(&state, checkpoint).into_iter().rev() {
            let entries = pool.entries(version).collect::<Result<Vec<_>>>()?;
            let file = |entry: &Entry| {
                let inside =
                    str::from_utf8(&entry.path).ok()?.strip_prefix(OUTPUT)?.strip_prefix('/')?;
                let (node, path) = inside.split_once('/')?;
                let stamp = Stamp { size: entry.file()?.size, modified: entry.modified };
                Some((node.parse().ok()?, path.into(), stamp))
            };
            if entries.iter().any(|entry| entry.path == OUTPUT.as_bytes()) {
                let files = entries.iter().filter_map(file).collect();
                return Ok(Some(Self { version: version.clone(), files }));
            }
        }
        Ok(None)
    }
}

/// The run whose nodes' own files a version holds, if it is one of those.
pub fn run_of_node_files(version: &Version) -> Option<&str> {
    let run = version.name.as_str().strip_suffix(OTHER_NODES)?.strip_suffix('/')?;
    let is_of_run = |name: &Name| {
        name.as_str().strip_prefix(run).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let is_derived =
        matches!(&version.derived_from[..], [checkpoint] if is_of_run(&checkpoint.name));
    (version.kind == Kind::Artifact && is_derived).then_some(run)
}

/// Whether the checkpoint that a version of `RUN/other-nodes` goes with is held, or what a rule has
/// left of it.
pub fn has_its_checkpoint(state: &State, node_files: &Version) -> bool {
    node_files.derived_from.iter().any(|checkpoint| {
        let mut held =
            state.names.get(&checkpoint.name).into_iter().flat_map(|own| own.versions.values());
        held.any(|held| held.version.place() == checkpoint.number)
    })
}

/// Whether nodes saved different files at one of a checkpoint's paths.
pub fn has_nodes_own_copies(pool: &Pool, checkpoint: &Version) -> Result<bool> {
    for version in node_files_of(&pool.state(), checkpoint) {
        if pool.lookup(version, OUTPUT.as_bytes())?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The live versions of `RUN/other-nodes` that go with a checkpoint.
pub fn node_files_of<'a>(state: &'a State, checkpoint: &Version) -> Vec<&'a Arc<Version>> {
    let name = checkpoint.capture.as_ref().and_then(|capture| capture.run.join(OTHER_NODES).ok());
    let live = name.and_then(|name| state.names.get(&name)).into_iter().flat_map(|own| own.live());
    live.filter(|version| version.derived_from == [checkpoint.id()]).collect()
}
