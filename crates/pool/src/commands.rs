//! The command that each attempt ran. It may hold a secret that masking missed, so it is kept in an
//! object that can be deleted, and not in the journal, which can never be edited.

use std::collections::BTreeSet;

use tender_codec::Hash;

use crate::error::if_present;
use crate::{Attempt, Name, Pool, Result};

fn folder_of(run: &Name) -> String {
    format!("commands/{:.32}/", Hash::of(run.as_str().as_bytes()))
}

fn first_name(attempt: &Attempt) -> &Name {
    attempt.first_name.as_ref().unwrap_or(&attempt.run)
}

/// The key of an attempt's command. It uses the start time, since the command must be stored before
/// the entry that numbers the attempt.
fn key_of(attempt: &Attempt) -> String {
    format!("{}{}.json", folder_of(first_name(attempt)), attempt.started.as_nanosecond())
}

impl Pool {
    /// Stores an attempt's command. A command is only for people to read, so a failure is no reason
    /// to stop a job.
    pub fn keep_command(&self, attempt: &Attempt, command: &[String]) {
        let json = serde_json::to_vec(command).unwrap_or_default();
        if let Err(error) = self.store().put(&key_of(attempt), vec![json.into()]) {
            self.warn(&format!("the command is not recorded: {error}"));
        }
    }

    /// The command that an attempt ran. Empty if it has been erased.
    pub fn command_of(&self, attempt: &Attempt) -> Result<Vec<String>> {
        if !attempt.command.is_empty() {
            return Ok(attempt.command.clone());
        }
        let json = if_present(self.store().get(&key_of(attempt)))?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    /// Erases a run's stored commands, and returns how many it had.
    pub fn erase_commands(&self, run: &Name, is_dry_run: bool) -> Result<usize> {
        let (state, mut keys) = (self.state(), Vec::new());
        let attempts = state.runs.values().flat_map(|run| run.attempts.values());
        let (own, others): (Vec<_>, Vec<_>) = attempts.partition(|attempt| attempt.run == *run);
        for name in BTreeSet::from_iter(own.into_iter().map(first_name).chain([run])) {
            self.store().list(&folder_of(name), "", &mut |object| keys.push(object.key))?;
        }
        // Another run may have had the name.
        let others = BTreeSet::from_iter(others.into_iter().map(key_of));
        keys.retain(|key| !others.contains(key));
        if !is_dry_run {
            self.transfers().map(&keys, |key| Ok(self.store().delete(key)?))?;
        }
        Ok(keys.len())
    }
}
