//! The small files and links, such as `latest`, by which a framework finds its checkpoint.

use std::fs;
use std::io;
use std::path::Path;

use tender_layouts::{Candidate, Pointer, is_pointers_name, repoint};
use tender_pool::Signpost;

use crate::records::signpost_of;

const TEXT_BYTES_MAX: u64 = 4096;

/// Reads the file or link at a path, if it could be a pointer.
pub fn read(folder: &Path, name: &str) -> Option<Pointer> {
    let path = folder.join(name);
    let metadata = fs::symlink_metadata(&path).ok()?;
    let target = if metadata.is_symlink() {
        fs::read_link(&path).ok()?.into_os_string().into_string().ok()?
    } else if metadata.is_file() && metadata.len() <= TEXT_BYTES_MAX {
        fs::read_to_string(&path).ok()?
    } else {
        return None;
    };
    Some(Pointer { name: name.into(), target, is_link: metadata.is_symlink() })
}

/// The signposts beside a checkpoint that lead into its series, as they would be if they led to it.
pub fn beside(out: &Path, candidate: &Candidate) -> Vec<Signpost> {
    let folder = out.join(candidate.parent());
    let names = fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let found = names
        .filter(|name| is_pointers_name(name))
        .filter_map(|name| repoint(read(&folder, &name)?, candidate));
    found.map(signpost_of).collect()
}

/// Adds the signposts now beside a checkpoint to those that its layout gave.
pub fn gather(out: &Path, candidate: &Candidate, signposts: &mut Vec<Signpost>) {
    let mut found = beside(out, candidate);
    found.retain(|found| !signposts.iter().any(|known| known.name == found.name));
    signposts.extend(found);
    fill_blanks(&out.join(candidate.parent()), signposts);
}

/// Reads empty signposts again. A marker counts from the moment that it is made, which may be
/// before its text is written.
fn fill_blanks(folder: &Path, signposts: &mut [Signpost]) {
    for blank in signposts.iter_mut().filter(|signpost| signpost.target.is_empty()) {
        if let Some(now) = read(folder, &blank.name) {
            *blank = signpost_of(now);
        }
    }
}

pub fn is_in_place(folder: &Path, wanted: &Signpost) -> bool {
    read(folder, &wanted.name).is_some_and(|found| {
        found.is_link == wanted.is_link && found.target.trim() == wanted.target.trim()
    })
}

/// Creates a signpost. Fails if anything is already at its path.
pub fn write(folder: &Path, Signpost { name, target, is_link }: &Signpost) -> io::Result<()> {
    if *is_link {
        std::os::unix::fs::symlink(target, folder.join(name))
    } else {
        io::Write::write_all(&mut fs::File::create_new(folder.join(name))?, target.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_marker_that_was_empty_is_read_again() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["done", "latest"] {
            fs::write(folder.path().join(name), "new").unwrap();
        }
        let mut signposts =
            [("done", ""), ("latest", "old"), ("gone", "")].map(|(name, target)| Signpost {
                name: name.into(),
                target: target.into(),
                is_link: false,
            });
        fill_blanks(folder.path(), &mut signposts);
        assert_eq!(signposts.map(|signpost| signpost.target), ["new", "old", ""]);
    }
}
