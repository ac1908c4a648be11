//! The kernel's table of mounts.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) const SUBTYPE: &str = "tender";

/// One line of the table. Its paths are escaped as the kernel has them.
#[derive(Debug, Clone)]
pub(crate) struct MountEntry {
    /// The device, as `MAJOR:MINOR`.
    pub(crate) device: String,
    /// The folder of the device that is mounted.
    root: String,
    point: String,
    kind: String,
    pub(crate) source: String,
}

/// The mounts that one process sees.
#[derive(Debug)]
pub struct MountTable(Vec<MountEntry>);

impl MountTable {
    /// Reads the table of `process`, which is an id or `self`.
    pub fn of(process: &str) -> Option<Self> {
        let table = std::fs::read(format!("/proc/{process}/mountinfo")).ok()?;
        Some(Self::parse(&String::from_utf8_lossy(&table)))
    }

    fn parse(table: &str) -> Self {
        let entry = |line: &str| {
            let (place, origin) = line.split_once(" - ")?;
            let (mut place, mut origin) = (place.split(' ').skip(2), origin.split(' '));
            let [device, root, point] = [(); 3].map(|()| place.next().map(String::from));
            let (kind, source) = (origin.next()?.into(), origin.next()?.into());
            Some(MountEntry { device: device?, root: root?, point: point?, kind, source })
        };
        Self(table.lines().filter_map(entry).collect())
    }

    /// The uppermost mount at a path with no links in it.
    fn at(&self, folder: &Path) -> Option<&MountEntry> {
        let point = escaped(folder);
        self.0.iter().rfind(|entry| entry.point == point)
    }

    /// Whether `other` is the table of a container that has been given `folder`, at any path.
    pub fn lends_to(&self, other: &Self, folder: &Path) -> bool {
        let top = |table: &Self| {
            table.at(Path::new("/")).map(|entry| (entry.device.clone(), entry.root.clone()))
        };
        let Some((own, point)) = folder.ancestors().find_map(|at| Some((self.at(at)?, at))) else {
            return false;
        };
        let on_device =
            Path::new(&own.root).join(escaped(folder.strip_prefix(point).unwrap_or(folder)));
        let shows_it = |entry: &MountEntry| {
            let root = Path::new(&entry.root);
            entry.device == own.device
                && (on_device.starts_with(root) || root.starts_with(&on_device))
        };
        top(self) != top(other) && other.0.iter().any(shows_it)
    }
}

impl MountEntry {
    fn is_tenders(&self) -> bool {
        self.kind.starts_with("fuse") && self.source.starts_with(&format!("{SUBTYPE}:"))
    }
}

fn escaped(path: &Path) -> String {
    let escape = |c: char| match c {
        ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", c as u8),
        _ => c.into(),
    };
    String::from_utf8_lossy(path.as_os_str().as_bytes()).chars().map(escape).collect()
}

/// The uppermost mount at a path with no links in it, if that is Tender's.
pub(crate) fn mounted_at(folder: &Path) -> Option<MountEntry> {
    MountTable::of("self")?.at(folder).filter(|entry| entry.is_tenders()).cloned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_lent_only_to_a_container_that_mounts_it() {
        let host_root = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n";
        let host = format!("{host_root}2 1 8:2 /vol /scratch rw shared:1 - xfs /dev/sdb rw");
        let (host, out) = (MountTable::parse(&host), Path::new("/scratch/my run/out"));
        let image = "7 6 0:50 / / rw - overlay overlay rw\n";
        for (root, lent, expected) in [
            (image, r"8:2 /vol/my\040run /work", true),
            (image, r"8:2 /vol/my\040run/out/step-10 /load", true),
            (image, "8:2 /vol/other /work", false),
            (image, "8:1 /var/lib/docker/hosts /etc/hosts", false),
            // A system service with a `/tmp` of its own.
            (host_root, "8:2 /vol /scratch", false),
        ] {
            let other = MountTable::parse(&format!("{root}8 7 {lent} rw - xfs /dev/sdb rw"));
            assert_eq!(host.lends_to(&other, out), expected, "{lent}");
        }
    }
}
