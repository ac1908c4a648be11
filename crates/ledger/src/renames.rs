//! A run's past costs follow it to its new name.

use tender_pool::{Name, Renaming};

use crate::Ledger;

impl Ledger {
    pub(crate) fn rename(&mut self, renaming: &Renaming) {
        let follow = |text: &mut String| {
            if let Some(new) = text.parse().ok().and_then(|old| renaming.name(&old)) {
                *text = new.to_string();
            }
        };
        for (run, clocks) in self.usage.runs.iter_mut().zip(&mut self.clocks) {
            let Ok(old) = run.name.parse::<Name>() else { continue };
            for clock in clocks {
                clock.inputs.iter_mut().for_each(|input| renaming.follow(input));
                clock
                    .saves
                    .iter_mut()
                    .for_each(|save| save.number = renaming.number(&old, save.number));
            }
            follow(&mut run.name);
        }
        self.usage.accounts.iter_mut().for_each(|account| follow(&mut account.name));
        self.index.accounts = self.usage.accounts.iter().cloned().zip(0..).collect();
        self.index_runs();
        for (old, known) in std::mem::take(&mut self.versions) {
            let known = known.into_iter().map(|(number, own)| (renaming.number(&old, number), own));
            self.versions
                .entry(renaming.name(&old).unwrap_or(old.clone()))
                .or_default()
                .extend(known);
        }
        self.scores.rename(renaming);
    }

    /// Indexes the runs by name. A run with attempts wins over one of the same name that only
    /// opened a lease.
    pub(crate) fn index_runs(&mut self) {
        let mut runs = Vec::from_iter(self.usage.runs.iter().zip(0..));
        runs.sort_by_key(|(run, _)| !run.attempts.is_empty());
        self.index.runs = runs.into_iter().map(|(run, at)| (run.name.clone(), at)).collect();
    }
}
