//! Planning from a state that has been overtaken.

use std::sync::Arc;

use tender_lifecycle::{Terms, TidyPlan};
use tender_policy::Settings;
use tender_pool::testing::{MemoryFiles, TINY};
use tender_pool::{Agreement, Draft, Error, Kind, Options, Pool, Progress, Result, System};
use tender_storage::MemoryStore;

fn plan(pool: &Pool) -> Result<TidyPlan> {
    let terms = Terms::in_force(pool).map_err(|invalid| Error::Refused(invalid.0))?;
    tender_lifecycle::plan(pool, terms, jiff::Timestamp::now())
}

#[test]
fn a_version_that_was_swept_meanwhile_is_not_taken_for_damage() -> Result<()> {
    let (store, progress) = (Arc::new(MemoryStore::default()), &Progress::default());
    let options = Options { limits: TINY, ..Options::new(Arc::new(System(|_| {})), "test".into()) };
    let (pool, _) = Pool::init(store.clone(), options.clone())?;
    // Enough shelves that the list of its needs is an object of its own.
    let files = MemoryFiles((0..50).map(|byte| (vec![b'A' + byte], vec![byte])).collect());
    let version = pool.put(&files, &Draft::new("name".parse()?, Kind::Dataset), progress)?;
    let stale = Pool::open(store, options)?;

    pool.remove(&[version], true)?;
    tender_lifecycle::apply(&pool, &plan(&pool)?, progress)?;
    assert_eq!(tender_lifecycle::apply(&stale, &plan(&stale)?, progress)?.released, 0);
    Ok(())
}

#[test]
fn a_plan_moves_all_but_what_has_been_renamed_out_of_its_rule() -> Result<()> {
    let (tier, progress) = (Arc::new(MemoryStore::default()), &Progress::default());
    let options = Options {
        open_tier: Arc::new(move |_, _| Ok(tier.clone())),
        ..Options::new(Arc::new(System(|_| {})), "test".into())
    };
    let (pool, _) = Pool::init(Arc::new(MemoryStore::default()), options)?;
    let rules = "tier.cool = { url = '/cool', usd_per_tb_month = 1 }
        rule = [{ name = 'old/*', move = { to = 'cool', after = '0' } }]";
    let terms = Settings::parse(rules).and_then(|settings| Terms::new(&pool, settings));
    pool.apply_settings(
        &terms.map_err(|invalid| Error::Refused(invalid.0))?.agreement(&pool, false),
    )?;
    for name in ["old/a", "old/b"] {
        let files = MemoryFiles([(b"file".into(), name.into())].into());
        pool.put(&files, &Draft::new(name.parse()?, Kind::Dataset), progress)?;
    }
    let due = plan(&pool)?;

    pool.rename(|state| state.renaming(&"old/a".parse()?, &"in-use".parse()?))?;
    assert!(tender_lifecycle::apply(&pool, &due, progress)?.has_left_moves);
    for (name, tier) in [("in-use", "home"), ("old/b", "cool")] {
        let version = pool.state().resolve(&name.parse()?)?;
        assert_eq!(pool.tiers_of(&version)?, [tier.into()].into(), "{name}");
    }
    Ok(())
}

#[test]
fn a_plan_expires_nothing_once_the_settings_have_changed() -> Result<()> {
    let (store, progress) = (Arc::new(MemoryStore::default()), &Progress::default());
    let (pool, _) = Pool::init(store, Options::new(Arc::new(System(|_| {})), "test".into()))?;
    let files = MemoryFiles([(b"file".into(), b"text".into())].into());
    pool.remove(
        &[pool.put(&files, &Draft::new("name".parse()?, Kind::Dataset), progress)?],
        false,
    )?;
    let due = plan(&pool)?;
    assert_eq!(due.expire.len(), 1);

    pool.apply_settings(&Agreement {
        text: "trash.keep = '99999d'".into(),
        ..Agreement::default()
    })?;
    let done = tender_lifecycle::apply(&pool, &due, progress)?;
    assert_eq!((done.expired, done.released), (0, 0));
    Ok(())
}
