//! Finding the links to files that are fetched on demand.

use std::fs;
use std::path::{Path, PathBuf};

use tender_pool::{ON_DEMAND_MARK, on_demand_target};

use crate::session::{detach, is_dead};
use crate::table::mounted_at;

/// The on-demand links below `root`, each with its target. The search stays out of mounted
/// datasets.
pub(super) fn links_below(root: &Path) -> Vec<(PathBuf, PathBuf)> {
    let device = |path: &Path| rustix::fs::lstat(path).ok().map(|found| found.st_dev);
    let (mut folders, mut links, own) = (vec![root.to_owned()], Vec::new(), device(root));
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let (Ok(kind), path) = (entry.file_type(), entry.path()) else { continue };
            if kind.is_dir() && (device(&path) == own || mounted_at(&path).is_none()) {
                folders.push(path);
            } else if kind.is_symlink() {
                links.extend(on_demand_target(&path).map(|target| (path, target)));
            }
        }
    }
    links
}

/// Removes the mounts that this user's killed Tenders have left, whether or not a link still leads to one.
fn clear_dead_mounts() {
    let Ok(folder) = std::env::temp_dir().canonicalize() else { return };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name());
        let owner =
            name.to_str().and_then(|name| name.strip_suffix(ON_DEMAND_MARK)?.split('-').next());
        // Asking the mount of a Tender that is suspended would wait until it goes on.
        if owner.is_some_and(|id| !Path::new("/proc").join(id).exists()) && is_dead(&path) {
            let _ = detach(&path).and_then(|()| fs::remove_dir(&path));
        }
    }
}

/// Removes dead mounts, and the links to them below these folders.
pub fn clear_dead_links<'a>(roots: impl Iterator<Item = &'a PathBuf>) {
    clear_dead_mounts();
    for (link, _) in roots.flat_map(|root| links_below(root)).filter(|(_, target)| !target.exists())
    {
        let _ = fs::remove_file(link);
    }
}
