//! Reserving a file's blocks, and filling them through a mapping.
//!
//! Threads can fill one file's pages side by side that way, where `write` takes them one at a time.
//! It costs more processor time, because the kernel clears each page first.

use std::fs::File;
use std::io;

#[cfg(target_os = "linux")]
pub(super) fn reserve(file: &File, size: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, size)?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn reserve(_: &File, _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) struct Mapped(memmap2::MmapRaw);

impl Mapped {
    /// Maps a file in a restore's private folder, whose blocks are reserved.
    pub(super) fn new(file: &File, size: u64) -> Option<Self> {
        /// ext4, XFS and tmpfs write reserved blocks in place, so a full disk cannot fail a fault.
        const IN_PLACE: [u32; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
        if !IN_PLACE.contains(&(rustix::fs::fstatfs(file).ok()?.f_type as u32)) {
            return None;
        }
        file.set_len(size).ok()?;
        let map = memmap2::MmapRaw::map_raw(file).ok()?;
        // With huge pages the kernel takes one fault where it would take 512.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Some(Self(map))
    }

    /// Copies bytes into the mapping. Fails, having written nothing, before Linux 5.14. No other
    /// thread may be writing the same bytes.
    #[allow(unsafe_code)]
    pub(super) fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (map, start) = (&self.0, offset as usize);
        if start.checked_add(bytes.len()).is_none_or(|end| end > map.len()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // A page that cannot be had is an error here, and would be a signal in the copy.
        #[cfg(target_os = "linux")]
        map.advise_range(memmap2::Advice::PopulateWrite, start, bytes.len())?;
        // SAFETY: the range is within the mapping, to which there is no reference. Letting go of a shared
        // mapping's pages loses nothing that was written to them, by this thread or by a neighbour.
        unsafe {
            map.as_mut_ptr().add(start).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            let release = memmap2::UncheckedAdvice::DontNeed;
            let _ = map.unchecked_advise_range(release, start, bytes.len());
        }
        Ok(())
    }
}
