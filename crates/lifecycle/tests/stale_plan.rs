//! Planning from a state that another tidy has overtaken.

use std::sync::Arc;

use tender_lifecycle::Terms;
use tender_pool::testing::{Files, TINY};
use tender_pool::{Draft, Error, Kind, Options, Pool, Progress, Result, System};
use tender_storage::Memory;

#[test]
fn a_version_that_was_swept_meanwhile_is_not_taken_for_damage() -> Result<()> {
    let (store, progress) = (Arc::new(Memory::default()), &Progress::default());
    let options = Options { limits: TINY, ..Options::new(Arc::new(System(|_| {})), "test".into()) };
    let (pool, _) = Pool::init(store.clone(), options.clone())?;
    // Enough shelves that the list of its needs is an object of its own.
    let files = Files((0..50).map(|byte| (vec![b'A' + byte], vec![byte])).collect());
    let version = pool.put(&files, &Draft::new("name".parse()?, Kind::Dataset), progress)?;
    let stale = Pool::open(store, options)?;

    let plan = |pool| {
        let terms = Terms::in_force(pool).map_err(|invalid| Error::Refused(invalid.0))?;
        tender_lifecycle::plan(pool, terms, jiff::Timestamp::now())
    };
    pool.remove(&[version], true)?;
    tender_lifecycle::apply(&pool, &plan(&pool)?, progress)?;
    assert_eq!(tender_lifecycle::apply(&stale, &plan(&stale)?, progress)?.released, 0);
    Ok(())
}
