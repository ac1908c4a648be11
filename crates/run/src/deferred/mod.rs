//! Deferred saves: the job copies a save to shared memory and goes on, and a writer finishes the file.
//!
//! 1. The probe makes the file at its full size, takes a write lease on it, and copies the tensors to its arena.
//! 2. It marks the file as unwritten, posts an order that carries the open file, and gives the file its name.
//! 3. The writer reads the order, which stays in the queue. It writes the file, the index last.
//! 4. It removes the mark, gives up the lease, and only then takes the order from the queue.
//!
//! Whoever opens the file meanwhile waits on the lease. Each of the job's processes that saves has a
//! writer of its own, which outlives both it and `tender run`. If the writer dies, the queue keeps the
//! order and the lease, and either of those two starts another.
//!
//! If the disk fails a write, the file is cut short and the job's next save raises the error.
//! A job that ends before that has failed, as it would have alone.

#[cfg(target_os = "linux")]
mod arena;
#[cfg(target_os = "linux")]
pub(crate) mod host;
pub(crate) mod marks;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod order;
#[cfg(target_os = "linux")]
mod syncer;
#[cfg(target_os = "linux")]
pub(crate) mod writer;

#[cfg(not(target_os = "linux"))]
pub(crate) mod host {
    #[derive(Default)]
    pub(crate) struct Host;

    impl Host {
        pub(crate) fn offer(
            &self,
            _: &super::marks::Marks,
            _: &std::path::Path,
        ) -> Vec<(&'static str, std::ffi::OsString)> {
            Vec::new()
        }

        pub(crate) fn has_unraised_error(&self) -> bool {
            false
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) mod writer {
    pub fn serve_if_writer() -> bool {
        false
    }
}
