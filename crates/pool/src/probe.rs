//! Proving the one atomic step that a pool needs.

use std::sync::Barrier;

use tender_storage::{Bytes, ErrorKind, Store};

use crate::{Error, Result};

/// Where objects that only test a store are written.
pub const PROBES: &str = "tmp/";
const WRITERS: usize = 16;
/// How many races test a bucket. The first race in a bucket also opens the connections, so the
/// later ones are closer.
const BUCKET_RACES: usize = 6;

/// Tests that the store's put-if-absent is atomic. Some stores accept the condition and overwrite
/// anyway. Others check it and then write, so that two writers who arrive together both win.
/// Without `in_parallel`, only the first kind is found.
pub fn prove_put_if_absent(store: &dyn Store, random: u64, in_parallel: bool) -> Result<()> {
    let races = if in_parallel && store.location().folder().is_none() { BUCKET_RACES } else { 1 };
    let mut faults = (0..races).map(|race| {
        let key = format!("{PROBES}{random:016x}-{race}.probe");
        let fault = fault_in_race(store, &key, if in_parallel { WRITERS } else { 1 });
        let _ = store.delete(&key);
        fault
    });
    let fault = match faults.find_map(|fault| fault.transpose()) {
        None => return Ok(()),
        Some(Ok(fault)) => fault,
        Some(Err(error)) if error.kind == ErrorKind::Unsupported => error.to_string(),
        Some(Err(error)) => return Err(error.into()),
    };
    let place = store.location();
    Err(Error::Refused(format!(
        "{place} cannot hold a pool, because it lacks put-if-absent ({fault}); choose another store, and use this one as a colder tier"
    )))
}

fn fault_in_race(
    store: &dyn Store,
    key: &str,
    writers: usize,
) -> tender_storage::Result<Option<String>> {
    let text = |writer: usize| Bytes::from(format!("writer {writer}\n"));
    let create = |writer| match store.create(key, text(writer)) {
        Err(error) if error.kind == ErrorKind::Exists => Ok(false),
        other => other.map(|()| true),
    };
    let start = Barrier::new(writers);
    let race = |writer| {
        start.wait();
        create(writer)
    };
    let answers = std::thread::scope(|scope| {
        let others = Vec::from_iter((1..writers).map(|writer| scope.spawn(move || race(writer))));
        let first = race(0);
        let others = others.into_iter().map(|other| other.join().unwrap_or(Ok(false)));
        Vec::from_iter([first].into_iter().chain(others))
    });
    // A store may throttle some of the writers for good. A winner that retried is told that it lost.
    if let Some(Err(error)) =
        answers.first().filter(|_| answers.iter().all(|answer| answer.is_err()))
    {
        return Err(error.clone());
    }
    let winners =
        Vec::from_iter((0..writers).filter(|&writer| matches!(answers[writer], Ok(true))));
    let before = store.get(key)?;
    Ok(if create(writers)? || store.get(key)? != before {
        Some("it let a second write replace the first".into())
    } else if winners.len() > 1 {
        Some(format!(
            "{} of {writers} writers who raced for one key were each told that they had won",
            winners.len()
        ))
    } else if winners.iter().any(|&winner| before != text(winner)) {
        Some("a writer who lost a race replaced the winner's object".into())
    } else {
        None
    })
}
