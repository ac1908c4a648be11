//! Adopting a real folder into a pool in memory.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tender_audit::GivenSource;
use tender_pool::{Deltas, Options, Progress, System};
use tender_storage::MemoryStore;

use super::*;

struct Scene {
    folder: TempDir,
    pool: Pool,
}

impl Scene {
    fn with(paths: &[&str]) -> Self {
        let options = Options::new(std::sync::Arc::new(System(|_| {})), "ada".into());
        let (pool, _) = Pool::init(std::sync::Arc::new(MemoryStore::default()), options).unwrap();
        let scene = Self { folder: tempfile::tempdir().unwrap(), pool };
        paths.iter().for_each(|path| scene.write(path, "{\"text\": \"a\"}\n"));
        scene
    }

    /// Every file gets the same old time.
    fn write(&self, path: &str, row: &str) {
        let path = self.folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, row.repeat(10_000)).unwrap();
        let written = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
        File::open(path).unwrap().set_modified(written).unwrap();
    }

    fn adopting<T>(&self, work: impl FnOnce(&Adoption<'_>) -> T) -> T {
        let options = tender_audit::Options {
            layouts: Layouts::default(),
            book: tender_cost::Book::of(&Default::default()).unwrap(),
            hints: Default::default(),
            left_out: Vec::new(),
            class_prices: Vec::new(),
            read_bytes: u64::MAX,
            may_warm: true,
            now: jiff::Timestamp::now(),
        };
        let location = Some(Location::Folder(self.folder.path().into()));
        let sources = vec![GivenSource { location, price: None }];
        let survey = Survey::of(sources, &options, &|_| {}).unwrap();
        work(&Adoption::new(&self.pool, &survey, &options.layouts).unwrap())
    }

    /// Stores what is new, and says what became of each item.
    fn adopt(&self) -> Vec<String> {
        self.adopting(|adoption| {
            let carry_out = |Planned { item, kind, verdict }| match verdict {
                AdoptChoice::Store(name) => {
                    let stored =
                        adoption.store(item, &name, kind, Deltas::Off, &Progress::default());
                    format!("new {}", stored.unwrap())
                }
                AdoptChoice::Stored(version) => format!("had {version}"),
                AdoptChoice::Skip(cause) | AdoptChoice::Refuse(cause) => cause,
            };
            adoption.plan(None, &|_| true).unwrap().into_iter().map(carry_out).collect()
        })
    }
}

#[test]
fn paths_that_make_one_name_get_two_and_nothing_is_stored_twice() {
    let scene = Scene::with(&["wiki:en/train.jsonl", "wiki@en/train.jsonl"]);
    assert_eq!(scene.adopt(), ["new wiki_en@1", "new wiki_en-2@1"]);
    assert_eq!(scene.adopt(), ["had wiki_en@1", "had wiki_en-2@1"]);
}

#[test]
fn an_original_is_removed_only_if_its_bytes_are_the_stored_ones() {
    let paths = ["edited/train.jsonl", "same/train.jsonl"];
    let scene = Scene::with(&paths);
    scene.adopt();
    // It keeps its size and its time.
    scene.write(paths[0], "{\"text\": \"b\"}\n");
    scene.adopting(|adoption| {
        for removal in adoption.removals(&|_| true).unwrap() {
            let _ = adoption.remove(&removal, &Progress::default());
        }
    });
    assert_eq!(paths.map(|path| scene.folder.path().join(path).exists()), [true, false]);
}
