//! This machine's disk, processors and FUSE.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use tender_codec::{Codec, Element, Hash};

use crate::{CheckResult, Doctor, noise};

const BLOCK: usize = 8 << 20;
const BLOCKS_MAX: u64 = 32;
const CHUNK: usize = 1 << 20;
const LOW_SPACE: u64 = 10_000_000_000;

impl Doctor<'_> {
    /// Measures a folder's disk. The test file has no name, so that even a kill leaves nothing
    /// behind.
    pub fn measure_disk(&mut self, folder: &Path) {
        let place = folder.display();
        match self.time_disk(folder) {
            Err(error) => self.record(
                "disk",
                CheckResult::Failed,
                format!("{place}: {error}; choose a folder with --dir"),
            ),
            Ok(free) if free < LOW_SPACE => {
                self.record(
                    "disk",
                    CheckResult::Warning,
                    format!("{place} has under 10 GB free; a run needs room for two checkpoints"),
                );
            }
            Ok(_) => self.record("disk", CheckResult::Ok, format!("{place} can be written")),
        }
    }

    fn time_disk(&mut self, folder: &Path) -> io::Result<u64> {
        let free = tender_pool::free_bytes(folder)?;
        self.measures.disk_free_bytes = Some(free).filter(|free| *free < u64::MAX);
        let (file, block) = (tempfile::tempfile_in(folder)?, noise(BLOCK));
        let (most, start) =
            ((free / 10 / BLOCK as u64).clamp(1, BLOCKS_MAX) as usize, Instant::now());
        self.repeat(1, most, |_, at| file.write_all_at(&block, (at * BLOCK) as u64))?;
        file.sync_data()?;
        let length = file.metadata()?.len();
        self.measures.disk_write = Some(length as f64 / start.elapsed().as_secs_f64());
        // Drop the file from the page cache, or it would be read from memory.
        #[cfg(target_os = "linux")]
        if rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).is_ok() {
            let (mut block, start) = (block, Instant::now());
            (0..length).step_by(BLOCK).try_for_each(|at| file.read_exact_at(&mut block, at))?;
            self.measures.disk_read = Some(length as f64 / start.elapsed().as_secs_f64());
        }
        Ok(free)
    }

    /// Measures the codec on every core, with bf16 values whose exponents spread as those of
    /// weights do.
    pub fn measure_codec(&mut self) {
        let weight = |bytes: &[u8]| {
            let value = f32::from(i16::from_le_bytes([bytes[0], bytes[1]]))
                + f32::from(i16::from_le_bytes([bytes[2], bytes[3]]));
            (((value * 1e-6).to_bits() >> 16) as u16).to_le_bytes()
        };
        let chunk = Vec::from_iter(noise(2 * CHUNK).chunks_exact(4).flat_map(weight));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let codecs = Vec::from_iter((0..cores).map(|_| Mutex::new(Codec::default())));
        let codec =
            |thread: usize| codecs[thread].lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let timed = || {
            let (frame, hash) = (codec(0).encode(&chunk, Element::Bf16)?, Hash::of(&chunk));
            let encode = self.repeat(cores, 128, |thread, _| {
                std::hint::black_box(Hash::of(&chunk));
                codec(thread).encode(&chunk, Element::Bf16).map(drop)
            })?;
            self.repeat(cores, 128, |thread, _| codec(thread).decode(&frame, &[], &hash).map(drop))
                .map(|decode| (encode, decode))
        };
        match timed() {
            Ok((encode, decode)) => {
                (self.measures.encode, self.measures.decode) =
                    (Some(encode * CHUNK as f64), Some(decode * CHUNK as f64));
                self.record("codec", CheckResult::Ok, "compressed data reads back");
            }
            Err(error) => self.record(
                "codec",
                CheckResult::Failed,
                format!("{error}; test this machine's memory"),
            ),
        }
    }

    pub fn check_fuse(&mut self) {
        match tempfile::tempdir().and_then(|folder| tender_mount::try_fuse(folder.path())) {
            Ok(()) => self.record("fuse", CheckResult::Ok, "a version can be mounted"),
            Err(error) => self.record(
                "fuse",
                CheckResult::Warning,
                format!("no mount is possible ({error}), so --data copies its files first; install fuse3, or give the container /dev/fuse"),
            ),
        }
    }
}
