//! A command that looked at the pool before someone else's rename, and writes after it.

#![cfg(feature = "testing")]

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tender_pool::testing::MemoryFiles;
use tender_pool::{
    Attempt, Draft, Error, Held, Input, Kind, Options, Pool, Progress, Reduction, Result, System,
    Version,
};
use tender_storage::MemoryStore;

/// Two handles on one pool.
fn pools() -> Result<(Pool, Pool)> {
    let store = Arc::new(MemoryStore::default());
    let options = || Options::new(Arc::new(System(|_| {})), "test".into());
    Ok((Pool::init(store.clone(), options())?.0, Pool::open(store, options())?))
}

fn put(pool: &Pool, name: &str, base: Option<&Version>) -> Result<Arc<Version>> {
    let draft = Draft {
        adapts: base.map(Version::id),
        derived_from: Vec::from_iter(base.map(Version::id)),
        ..Draft::new(name.parse()?, Kind::Model)
    };
    pool.put(&MemoryFiles([(b"file".into(), name.into())].into()), &draft, &Progress::default())
}

fn rename(pool: &Pool, from: &str, to: &str) -> Result<()> {
    pool.refresh()?;
    pool.rename(|state| state.renaming(&from.parse()?, &to.parse()?)).map(drop)
}

fn live(pool: &Pool) -> Vec<String> {
    let state = pool.state();
    state.names.values().flat_map(|history| history.live()).map(ToString::to_string).collect()
}

#[test]
fn an_upload_names_its_base_model_as_that_is_called_when_it_commits() -> Result<()> {
    let (uploader, other) = pools()?;
    let old = put(&uploader, "base", None)?;
    // The new name has a past, and the old name is used again.
    other.remove(&[put(&other, "llama", None)?], true)?;
    rename(&other, "base", "llama")?;
    let new = put(&other, "base", None)?;
    rename(&other, "llama", "models/llama")?;
    for (base, expected) in [(old, "models/llama@2"), (new, "base@2")] {
        let adapter = put(&uploader, "adapter", Some(&base))?;
        let named = adapter.adapts.iter().chain(&adapter.derived_from).map(ToString::to_string);
        assert_eq!(Vec::from_iter(named), [expected; 2]);
    }
    Ok(())
}

#[test]
fn an_attempt_names_what_it_reads_as_that_is_called_when_it_starts() -> Result<()> {
    let (starter, other) = pools()?;
    let base = put(&starter, "base", None)?;
    let attempt = Attempt {
        resumed_from: Some(base.to_string()),
        inputs: vec![Input { version: base.id(), asked: "base".into(), path: "/model".into() }],
        ..Attempt::new("run".parse()?, "test".into(), base.time)
    };
    rename(&other, "base", "llama")?;
    let (attempt, _lease) = starter.start_attempt(attempt, &starter.state())?;
    assert_eq!(attempt.inputs[0].version.to_string(), "llama@1");
    assert_eq!(attempt.resumed_from.as_deref(), Some("llama@1"));
    Ok(())
}

#[test]
fn what_a_rule_leaves_of_an_adapter_names_its_base_model_as_that_is_called_now() -> Result<()> {
    let (tidier, other) = pools()?;
    let adapter = put(&tidier, "adapter", Some(&*put(&tidier, "base", None)?))?;
    rename(&other, "base", "llama")?;
    let all = Reduction { dropped: [].into(), rewritten: [].into(), is_strip: true };
    let (left, _) = tidier.open_lease("tidy", None)?.reduce(&adapter, &all, "a rule", |_| true)?;
    let named = left.adapts.iter().chain(&left.derived_from).map(ToString::to_string);
    assert_eq!(Vec::from_iter(named), ["llama@1"; 2]);
    Ok(())
}

#[test]
fn a_reader_holds_on_to_a_version_that_has_been_renamed() -> Result<()> {
    let (reader, other) = pools()?;
    let (version, run) = (put(&reader, "set", None)?, "run".parse()?);
    let leases = [reader.open_lease("mount", None)?, reader.open_run_lease(&run)?];
    rename(&other, "set", "corpus")?;
    leases[0].pin(&version)?;
    reader.note_read(&version, Some(&run));
    let state = reader.state();
    let held = state.leases.values().flat_map(|lease| &lease.reading).map(ToString::to_string);
    assert_eq!(Vec::from_iter(held), ["corpus@1"; 2]);
    Ok(())
}

#[test]
fn a_run_that_has_been_renamed_does_not_go_on_under_its_old_name() -> Result<()> {
    let (starter, other) = pools()?;
    let attempt =
        |run: &str| Ok::<_, Error>(Attempt::new(run.parse()?, "test".into(), Default::default()));
    starter.start_attempt(attempt("sweep/a")?, &starter.state())?.1.close()?;
    let planned = starter.state();
    rename(&other, "sweep", "old")?;
    let lease = starter.open_run_lease(&"sweep/a".parse()?).map(drop);
    let started = starter.start_attempt(attempt("sweep/a")?, &planned).map(drop);
    for refused in [lease, started] {
        assert!(refused.is_err_and(|error| error.to_string().contains("renamed to old/a")));
    }
    // A new run has no past to be parted from.
    starter.start_attempt(attempt("sweep/b")?, &planned).map(drop)
}

#[test]
fn an_undelete_brings_nothing_back_into_a_run_that_has_been_removed() -> Result<()> {
    let (pool, other) = pools()?;
    let attempt = Attempt::new("run".parse()?, "test".into(), Default::default());
    pool.start_attempt(attempt, &pool.state())?.1.close()?;
    let chosen = [put(&pool, "run", None)?];
    pool.remove(&chosen, false)?;
    other.refresh()?;
    other.rename(|state| state.removal(&"run".parse()?))?;
    assert!(
        pool.undelete(&chosen)
            .is_err_and(|error| error.to_string().contains("has just been removed"))
    );
    assert_eq!(live(&pool), [""; 0]);
    Ok(())
}

#[test]
fn after_any_renames_every_ref_that_a_version_has_had_leads_to_it() -> Result<()> {
    const NAMES: [&str; 5] = ["a", "b", "c", "a/x", "b/x"];
    for seed in 0..40 {
        let (mut dice, (pool, _)) = (SmallRng::seed_from_u64(seed), pools()?);
        // Each put has a lease of its own, which tells its version from all others.
        let mut known = BTreeMap::new();
        for _ in 0..40 {
            let [from, to] = [0; 2].map(|_| NAMES[dice.random_range(0..NAMES.len())]);
            if dice.random_bool(0.2) {
                put(&pool, from, None)?;
            } else if let Err(error) = rename(&pool, from, to) {
                assert!(matches!(error, Error::Refused(_) | Error::Missing(_)), "{error}");
            }
            let state = pool.state();
            for Held { version, .. } in state.held() {
                let first = *known.entry(version.id()).or_insert(version.lease);
                assert_eq!(first, version.lease, "seed {seed}: {version} has changed its meaning");
            }
            for (id, lease) in &known {
                let now = state.id_now(id.clone());
                let found = state.find(&now.name, now.number).map(|held| held.version.lease);
                assert_eq!(found, Some(*lease), "seed {seed}: {id} led to {now}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_removal_and_an_undelete_reach_the_versions_that_they_chose() -> Result<()> {
    let (remover, other) = pools()?;
    let chosen = [put(&remover, "a", None)?];
    put(&other, "a", None)?;
    rename(&other, "a", "b")?;
    remover.remove(&chosen, false)?;
    assert_eq!(live(&remover), ["b@2"]);
    rename(&other, "b", "a")?;
    rename(&other, "a", "c")?;
    remover.undelete(&chosen)?;
    assert_eq!(live(&remover), ["c@1", "c@2"]);
    Ok(())
}
