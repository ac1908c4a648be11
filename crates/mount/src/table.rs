//! The kernel's table of mounts.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) const SUBTYPE: &str = "tender";

/// One of Tender's.
pub(crate) struct Listed {
    pub(crate) source: String,
    /// `MAJOR:MINOR`.
    pub(crate) device: String,
}

/// What is uppermost at a path with no links in it, if that is Tender's.
pub(crate) fn mounted_at(folder: &Path) -> Option<Listed> {
    let mut escaped = Vec::new();
    for &byte in folder.as_os_str().as_bytes() {
        match byte {
            b' ' | b'\t' | b'\n' | b'\\' => escaped.extend(format!("\\{byte:03o}").bytes()),
            _ => escaped.push(byte),
        }
    }
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    let lines = table.split(|&byte| byte == b'\n');
    let mut rows = lines.map(|line| Vec::from_iter(line.split(|&byte| byte == b' ')));
    let row = rows.rfind(|row| row.get(4) == Some(&&escaped[..]))?;
    let dash = row.iter().position(|field| field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(row.get(index)?).into_owned());
    let (kind, source) = (text(dash + 1)?, text(dash + 2)?);
    let is_own = kind.starts_with("fuse") && source.starts_with(&format!("{SUBTYPE}:"));
    is_own.then_some(Listed { source, device: text(2)? })
}
