//! Naming the versions that go, and whose chunks stay because deltas are coded against them.

use std::sync::Arc;

use tender_pool::{ChunkSet, Error, Pool, Result, State, Version};

/// The most dependent versions to examine, since each takes reading a manifest. Past this, only the
/// newest are read and the figures are a lower bound.
const DEPENDANTS_MAX: usize = 256;

#[derive(Debug)]
pub struct HeldBase {
    pub version: Arc<Version>,
    pub bytes: u64,
    pub dependants: Vec<Arc<Version>>,
}

/// The versions that go but whose chunks stay as bases of deltas. Each of `versions` comes with
/// whether it stays.
pub(crate) fn held(
    pool: &Pool,
    state: &State,
    versions: &[(&Version, bool)],
) -> Result<Vec<HeldBase>> {
    if versions.iter().all(|(_, stays)| *stays)
        || state.shelves.values().all(|shelf| shelf.deltas == 0)
    {
        return Ok(Vec::new());
    }
    let (mut going, mut dependants, mut in_files, mut released) =
        (Vec::new(), Vec::new(), ChunkSet::default(), ChunkSet::default());
    pool.needs_of_each(versions.iter().map(|(version, _)| *version), |at, needs| {
        let has_deltas = needs
            .shelves()
            .any(|(id, _)| state.shelves.get(&id).is_some_and(|shelf| shelf.deltas > 0));
        let Some(held) = state.find(&versions[at].0.name, versions[at].0.number) else { return };
        let (_, stays) = versions[at];
        if !stays {
            released.absorb(&needs);
            going.push((held.version.clone(), needs));
        } else if has_deltas {
            dependants.push((held.version.clone(), needs));
        } else {
            in_files.absorb(&needs);
        }
    })?;
    dependants.retain(|(_, needs)| !needs.shared_with(&released).is_empty());
    dependants.sort_by_key(|(version, _)| version.time);
    // What cannot be read is for `verify` to name.
    let chunks_and_bases = |version: &Version| match pool.chunks_and_bases(version) {
        Err(Error::Damaged(_)) => Ok(Default::default()),
        read => read,
    };
    let (mut leaning, mut stuck) = (Vec::new(), ChunkSet::default());
    let newest = &dependants[dependants.len().saturating_sub(DEPENDANTS_MAX)..];
    pool.for_each(
        newest,
        |(version, _)| Ok((version, chunks_and_bases(version)?)),
        |(version, (own, bases))| {
            in_files.absorb(&own);
            stuck.absorb(&bases);
            leaning.push((version.clone(), bases));
            Ok(())
        },
    )?;
    stuck = stuck.without(&in_files);
    going.sort_by_key(|(version, _)| version.time);
    let mut held = Vec::new();
    for (version, needs) in going {
        if needs.shared_with(&stuck).is_empty() {
            continue;
        }
        let (own, mut bytes) = (chunks_and_bases(&version)?.0.shared_with(&stuck), 0);
        stuck = stuck.without(&own);
        for (shelf, ordinals) in
            own.shelves().filter_map(|(id, ordinals)| Some((state.shelves.get(&id)?, ordinals)))
        {
            bytes += pool.frame_bytes(shelf, ordinals)?.unwrap_or(0);
        }
        let dependants = leaning.iter().filter(|(_, bases)| !bases.shared_with(&own).is_empty());
        let dependants = dependants.map(|(version, _)| version.clone()).collect();
        held.extend((bytes > 0).then_some(HeldBase { version, bytes, dependants }));
    }
    Ok(held)
}
