//! Replacing a version by a part of it, with chunks so small that every edge falls inside one.

#![cfg(feature = "testing")]

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tender_codec::{ReadAt, Splice};
use tender_pool::testing::{MemoryFiles, TINY};
use tender_pool::{Draft, Kind, Options, Pool, Progress, Reduction, Result, System};
use tender_storage::MemoryStore;

#[test]
fn a_spliced_file_is_its_pieces_and_costs_what_was_rehearsed() -> Result<()> {
    for seed in 0..50 {
        let (mut dice, options) =
            (SmallRng::seed_from_u64(seed), Options::new(Arc::new(System(|_| {})), "test".into()));
        let (pool, _) =
            Pool::init(Arc::new(MemoryStore::default()), Options { limits: TINY, ..options })?;
        let old = Vec::from_iter((0..5000).map(|_| dice.random::<u8>()));
        let files =
            MemoryFiles([b"cut", b"end", b"old"].map(|name| (name.to_vec(), old.clone())).into());
        let version =
            pool.put(&files, &Draft::new("name".parse()?, Kind::Dataset), &Progress::default())?;

        let (mut splices, mut new, mut at) = (Vec::new(), Vec::new(), 0);
        while at < old.len() {
            let (end, added) = (
                (at + dice.random_range(1..1500)).min(old.len()),
                vec![7; dice.random_range(0..400)],
            );
            new.extend(old[at..end].iter().chain(&added));
            splices.extend([Splice::Kept(at as u64..end as u64), Splice::New(added)]);
            at = end + dice.random_range(0..700);
        }
        let reduction = Reduction {
            dropped: [b"end".into()].into(),
            rewritten: [(b"cut".into(), splices)].into(),
            is_strip: false,
        };
        let writes = pool.requests().writes;
        let rehearsed = pool.rehearse(&version, &reduction)?.added_bytes;
        assert_eq!(pool.requests().writes, writes);

        let (reduced, written) =
            pool.open_lease("test", None)?.reduce(&version, &reduction, "a rule", |_| true)?;
        assert_eq!(
            MemoryFiles::read(&pool, &reduced)?.0,
            [(b"cut".into(), new.clone()), (b"old".into(), old)].into()
        );
        // The rehearsal's ids are a few bytes longer.
        assert!((written..written * 11 / 10).contains(&rehearsed), "{written} {rehearsed}");
        assert!(!pool.state().is_live(&version) && reduced.origin == Some(1));

        let stored =
            pool.find(&reduced, b"cut")?.file().map(|file| pool.open_file(file)).transpose()?;
        let start = dice.random_range(0..new.len());
        assert_eq!(
            stored.and_then(|file| file.read_vec(start as u64, new.len() - start).ok()),
            Some(new[start..].to_vec())
        );
    }
    Ok(())
}
