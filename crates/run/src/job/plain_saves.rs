//! Telling the user why a save was not deferred, or was not finished.

use std::collections::BTreeSet;

use crate::deferred::marks::Marks;
use crate::observer::Observer;

pub(crate) struct PlainSaves<'a> {
    marks: Marks,
    observer: &'a dyn Observer,
    said: BTreeSet<String>,
}

impl<'a> PlainSaves<'a> {
    pub(crate) fn new(marks: Marks, observer: &'a dyn Observer) -> Self {
        Self { marks, observer, said: BTreeSet::new() }
    }

    /// Reports each reason and failure once, however many ranks have found it.
    pub(crate) fn check(&mut self) {
        for reason in self.marks.reasons() {
            if self.said.insert(reason.clone()) {
                self.observer.note(&format!("the job waited for its disk in a save: {reason}"));
            }
        }
        for failure in self.marks.failures() {
            if self.said.insert(failure.clone()) {
                self.observer.warn(&failure);
            }
        }
    }
}
