//! This machine's clock against the store's, which dates everything in a pool.

use jiff::SignedDuration;
use tender_storage::ErrorKind;

use crate::journal::SUMMARIES;
use crate::{Pool, Result};

const TOLERATED: SignedDuration = SignedDuration::from_mins(5);

impl Pool {
    /// How far this machine's clock is ahead of the store's, if that is more than a few minutes.
    pub fn clock_lead(&self) -> Result<SignedDuration> {
        let (key, before) = (format!("{SUMMARIES}clock"), self.options().environment.now());
        match self.store().put(&key, Vec::new()) {
            // A full disk must still be tidied.
            Err(error) if error.kind == ErrorKind::Full => return Ok(SignedDuration::ZERO),
            written => written?,
        }
        let mut lead = SignedDuration::ZERO;
        self.store().list(SUMMARIES, "", &mut |object| {
            if object.key == key {
                lead = before.duration_since(object.modified);
            }
        })?;
        Ok(if lead > TOLERATED { lead } else { SignedDuration::ZERO })
    }
}
