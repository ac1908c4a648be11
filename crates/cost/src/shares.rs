//! Who pays for data that no run made: each month, the runs that read it, by the bytes that they read.

use std::collections::{BTreeMap, HashMap};

use crate::money::portion;
use crate::rates::{Sums, less};
use crate::{Millis, Period, Unit, Usage};

const WHOLE: i64 = 1 << 60;

/// The bytes read, by source, then by the start of the month, then by the reader's account.
pub(crate) struct Readers(HashMap<u32, BTreeMap<Millis, BTreeMap<u32, u128>>>);

impl Readers {
    /// Adds up who read what. An attempt's reads are spread evenly over its time. What was not
    /// counted is taken to have been read once.
    pub(crate) fn of(usage: &Usage, now: Millis) -> Self {
        let mut readers = Self(HashMap::new());
        for attempt in usage
            .runs
            .iter()
            .flat_map(|run| &run.attempts)
            .filter(|attempt| !attempt.readings.is_empty())
        {
            let (from, until) = (attempt.from, attempt.until().min(now).max(attempt.from + 1));
            for start in [from].into_iter().chain(Period::starts(from, until, Unit::Month)) {
                let month = Period::around(start, Unit::Month);
                for reading in &attempt.readings {
                    let bytes = reading.bytes.unwrap_or(reading.size);
                    let part = portion(bytes.into(), month.end().min(until) - start, until - from);
                    if bytes > 0 {
                        let months = readers.0.entry(reading.source).or_default();
                        *months
                            .entry(month.start())
                            .or_default()
                            .entry(attempt.account)
                            .or_default() += part.max(1) as u128;
                    }
                }
            }
        }
        readers
    }

    pub(crate) fn has(&self, source: u32) -> bool {
        self.0.contains_key(&source)
    }

    pub(crate) fn split(&self, sources: &[u32], month: Millis) -> Split {
        let mut weights = BTreeMap::<u32, u128>::new();
        for (account, bytes) in
            sources.iter().filter_map(|source| self.0.get(source)?.get(&month)).flatten()
        {
            *weights.entry(*account).or_default() += bytes;
        }
        let total = weights.values().sum::<u128>();
        let (shift, mut so_far) = (64u32.saturating_sub(total.leading_zeros()), 0);
        let mark = |(account, bytes)| {
            so_far += bytes;
            (account, ((so_far >> shift) * WHOLE as u128 / (total >> shift)) as i64)
        };
        Split(weights.into_iter().map(mark).collect())
    }
}

/// Each account with where its share ends, from 0 to `WHOLE`. Empty if nobody read.
#[derive(Default)]
pub(crate) struct Split(Vec<(u32, i64)>);

impl Split {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What each reader owes of the month's sums growing from `before` to `after`, with its part of
    /// some bytes. The parts add up exactly, over readers and over time.
    pub(crate) fn parts(
        &self,
        before: Sums,
        after: Sums,
        bytes: i128,
    ) -> impl Iterator<Item = (u32, Sums, i128)> {
        let mut below = (Sums::default(), 0);
        self.0.iter().map(move |&(account, mark)| {
            let up_to = |amount| portion(amount, mark, WHOLE);
            let own = (less(after.map(up_to), before.map(up_to)), up_to(bytes));
            let others = std::mem::replace(&mut below, own);
            (account, less(own.0, others.0), own.1 - others.1)
        })
    }
}
