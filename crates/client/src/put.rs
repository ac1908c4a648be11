//! Storing a folder, a file, a bucket's objects or a Hub repository.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use tender_checkpoints::Described;
use tender_layouts::{FolderKind, folder_of};
use tender_lifecycle::{Terms, outlook};
use tender_policy::{Deltas as Choice, Pattern};
use tender_pool::{
    Attempt, Checkpoint, Deltas, Draft, FolderSource, Kind, Links, Name, Pool, Progress, Ref,
    RemoteSource, Role, State, Version,
};
use tender_storage::{HubUrl, Location, Origin, Repository};

use crate::{Client, Usage, calling_run, check_budgets, locate, reading};

pub struct Put {
    /// A path, or a URL.
    pub source: OsString,
    pub name: Name,
    pub kind: Option<Kind>,
    pub step: Option<u64>,
    pub base: Option<Ref>,
    pub derived_from: Vec<Ref>,
    pub deltas: Option<Choice>,
    pub follow_links: bool,
    pub reread: bool,
    /// Patterns for the files to store, from a bucket or the Hub only. Empty means everything.
    pub only: Vec<Pattern>,
    pub metrics: Vec<(String, f64)>,
    pub message: Option<String>,
}

/// The deltas mode: `chosen`, or else the pool's setting. Unreadable settings give the default, so
/// that data is still stored.
pub fn deltas_in_force(pool: &Pool, chosen: Option<Choice>) -> Deltas {
    let agreed = || {
        let terms = Terms::in_force(pool).inspect_err(|error| pool.warn(&error.0));
        terms.map(|terms| terms.settings.deltas).unwrap_or_default()
    };
    match chosen.unwrap_or_else(agreed) {
        Choice::Auto => Deltas::Auto,
        Choice::Max => Deltas::Max,
        Choice::Off => Deltas::Off,
    }
}

impl Put {
    /// Stores the source. `open` is called once the source is known to exist.
    pub fn execute(
        &self,
        client: &Client,
        open: impl FnOnce() -> Result<Pool>,
        progress: &Progress,
    ) -> Result<(Pool, Arc<Version>)> {
        self.store(client, open, progress)
            .inspect(|(pool, version)| check_budgets(pool, &version.name))
    }

    fn store(
        &self,
        client: &Client,
        open: impl FnOnce() -> Result<Pool>,
        progress: &Progress,
    ) -> Result<(Pool, Arc<Version>)> {
        let url =
            self.source.to_str().filter(|text| text.contains("://") && !Path::new(text).exists());
        let (origin, source, kind): (Box<dyn Origin>, _, _) = match url.and_then(HubUrl::parse) {
            Some(url) => {
                let url = url.map_err(|error| Usage(error.to_string()))?;
                let repository = Repository::open(&url, Box::new(client.voice.note))?;
                let url = repository.url().clone();
                (
                    Box::new(repository),
                    url.to_string(),
                    Some(if url.is_dataset { Kind::Dataset } else { Kind::Model }),
                )
            }
            None if url.is_some_and(|url| url.starts_with("http")) => {
                bail!(Usage(
                    "a web address cannot be stored; for the Hub, write hf://ORG/REPO".into()
                ))
            }
            None => match url.map(|_| locate(&self.source)).transpose()? {
                Some(Location::Bucket(url)) => {
                    if matches!(client.location()?, Location::Bucket(own) if own.overlaps(&url) && own.endpoint == url.endpoint)
                    {
                        bail!("{} overlaps the pool; choose another source", Location::Bucket(url));
                    }
                    (tender_storage::open_origin(&url)?, Location::Bucket(url).to_string(), None)
                }
                Some(Location::Folder(path)) => {
                    return self.store_local(&path, client, open, progress);
                }
                None => return self.store_local(self.source.as_ref(), client, open, progress),
            },
        };
        let mut files = origin.files()?;
        if !self.only.is_empty() {
            files.retain(|file| Pattern::any_matches(&self.only, file.path.as_ref()));
            ensure!(!files.is_empty(), "no file of {source} matches --only");
        }
        let (pool, layouts) = (open()?, client.layouts()?);
        let seen = kind_of(files.iter().map(|file| file.path.as_str()));
        let draft = self.draft(&pool, kind, seen.filter(|_| kind.is_none()), None)?;
        let draft = foreseen(&pool, Draft { source: Some(source), ..draft });
        let role_of = |file: &[u8]| {
            if has_roles(&draft) {
                tender_checkpoints::role_of(&layouts, "", file)
            } else {
                Role::Other
            }
        };
        let version = pool.put(&RemoteSource::new(origin, files, role_of)?, &draft, progress)?;
        Ok((pool, version))
    }

    fn store_local(
        &self,
        path: &Path,
        client: &Client,
        open: impl FnOnce() -> Result<Pool>,
        progress: &Progress,
    ) -> Result<(Pool, Arc<Version>)> {
        ensure!(
            self.only.is_empty(),
            Usage("--only is for a bucket or the Hub; for a folder, name the part to store".into())
        );
        let links = if self.follow_links { Links::All } else { Links::ToHubBlobs };
        let source = FolderSource::new(path, Timestamp::now())?.following(links);
        let (pool, layouts) = (open()?, client.layouts()?);
        let files = first_files(path);
        let lone = match &files[..] {
            [only] => path.join(only),
            _ => path.into(),
        };
        let seen = kind_of(files.iter().map(String::as_str));
        let seen = seen.or_else(|| has_layers(&lone).then_some(Kind::Model));
        let draft = match tender_checkpoints::describe(path, layouts.clone()) {
            Some(Described::Whole(step, record)) => {
                self.draft(&pool, None, seen, Some((step, *record)))
            }
            // Stored as a checkpoint, a torn one would push a whole one out of what a rule keeps.
            Some(Described::Torn(reason)) => {
                let draft = self.draft(&pool, Some(Kind::Dataset), None, None)?;
                if self.kind.is_none() {
                    let (path, kind) = (path.display(), draft.kind.as_str());
                    pool.warn(&format!(
                        "{path} looks like an unfinished checkpoint ({reason}), and is stored with the kind {kind}; if it is whole, add --kind checkpoint"
                    ));
                }
                Ok(draft)
            }
            None => self.draft(&pool, None, seen, None),
        }?;
        let state = pool.state();
        let inputs = calling_attempt(&state).map_or(&[][..], |attempt| &attempt.inputs);
        let named = (draft.base.as_ref().filter(|base| base.name != self.name))
            .map(|base| base.adapts.clone().unwrap_or(base.id()));
        let adapts =
            tender_checkpoints::adapter_in(&pool, path, inputs).and_then(|found| named.or(found));
        let draft = foreseen(&pool, Draft { adapts, ..draft });
        let own_path = draft.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.path);
        let source = if has_roles(&draft) {
            source.with_roles(|file| tender_checkpoints::role_of(&layouts, own_path, file))
        } else {
            source
        };
        let own = own_folders(path, &pool, client)?;
        let source = source.keeping(|_, metadata| !own.contains(&(metadata.dev(), metadata.ino())));
        let version = pool.put(&source, &draft, progress)?;
        source.warnings().iter().for_each(|warning| pool.warn(warning));
        Ok((pool, version))
    }

    /// The draft of the new version. `evident` is the kind that the source says it is, and `seen`
    /// the one that its files' names suggest.
    fn draft(
        &self,
        pool: &Pool,
        evident: Option<Kind>,
        seen: Option<Kind>,
        recognised: Option<(Option<u64>, Checkpoint)>,
    ) -> Result<Draft> {
        let state = pool.state();
        let last = state.names.get(&self.name).and_then(|history| history.live().next_back());
        let is_checkpoint =
            self.step.is_some() || recognised.as_ref().is_some_and(|(_, found)| found.resumable);
        let has_step = recognised.as_ref().is_some_and(|(step, _)| step.is_some());
        // The name keeps the kind that it had before, unless that is only the default.
        let last = last.map(|version| version.kind).filter(|kind| *kind != Kind::Dataset);
        let seen = if has_step { Some(Kind::Checkpoint) } else { seen };
        if state.runs.contains_key(&self.name)
            && self.kind.is_none()
            && self.step.is_none()
            && recognised.is_none()
        {
            bail!(
                "{} is a run, and this is no checkpoint that Tender knows; choose another name, or add --kind",
                self.name
            );
        }
        let kind = (self.kind.or(is_checkpoint.then_some(Kind::Checkpoint)))
            .or((!self.derived_from.is_empty()).then(|| seen.unwrap_or(Kind::Derived)))
            .or(evident)
            .or(last)
            .or(seen)
            .unwrap_or(Kind::Dataset);
        let (step, checkpoint) = recognised.filter(|_| kind == Kind::Checkpoint).unzip();
        let parents = self.derived_from.iter().map(|parent| Ok(state.resolve(parent)?.id()));
        Ok(Draft {
            step: self.step.or(step.flatten()),
            base: self.base.as_ref().map(|base| state.resolve(base)).transpose()?,
            derived_from: parents.collect::<Result<_>>()?,
            deltas: deltas_in_force(pool, self.deltas),
            reread: self.reread,
            put_by: calling_attempt(&state).map(Attempt::id),
            notes: Vec::from_iter(pool.new_note(self.message.as_deref(), &self.metrics)?),
            checkpoint,
            ..Draft::new(self.name.clone(), kind)
        })
    }
}

/// The attempt whose job this process is part of, if its run is in this pool.
fn calling_attempt(state: &State) -> Option<&Attempt> {
    let attempts = &state.runs.get(&calling_run()?)?.attempts;
    let number = std::env::var("TENDER_ATTEMPT").ok().and_then(|text| text.parse().ok());
    number.and_then(|number| attempts.get(&number)).or(attempts.values().next_back())
}

fn kind_of<'a>(paths: impl IntoIterator<Item = &'a str>) -> Option<Kind> {
    folder_of(paths)
        .map(|folder| if folder == FolderKind::Model { Kind::Model } else { Kind::Checkpoint })
}

/// Whether a file is a state dict. Both safetensors and `torch.save` put their names at the start.
fn has_layers(file: &Path) -> bool {
    let mut start = Vec::new();
    file.to_str().is_some_and(tender_layouts::is_tensors)
        && file.is_file()
        && File::open(file).and_then(|file| file.take(16 << 10).read_to_end(&mut start)).is_ok()
        && (start.starts_with(b"PK") || start.get(8) == Some(&b'{'))
        && start.windows(7).any(|word| word == b".weight")
}

/// The first file names in a folder and its subfolders. A model has far fewer files than the limit
/// here.
fn first_files(folder: &Path) -> Vec<String> {
    const NAMES_MAX: usize = 1000;
    let names_in = |folder: &Path| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().take(NAMES_MAX);
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let top = Vec::from_iter(names_in(folder));
    let below = top
        .iter()
        .flat_map(|top| names_in(&folder.join(top)).map(move |name| format!("{top}/{name}")));
    below.take(NAMES_MAX).chain(top.iter().cloned()).collect()
}

/// Stores a version in another pool, with its tags and notes.
pub fn copy(
    pool: &Pool,
    version: &Version,
    target: &Pool,
    name: Name,
    progress: &Progress,
) -> Result<Arc<Version>> {
    // Frames are sent as they are, so none can be weighed against what its base will cost there.
    let draft = Draft::new(name.clone(), version.kind);
    let is_ruled = outlook(target, &draft, None, version.checkpoint.as_ref()).is_some();
    let deltas = if is_ruled { Deltas::Off } else { deltas_in_force(target, None) };
    let copy = || Ok(pool.copy(version, target, name, deltas, progress)?);
    reading(pool, version, false, copy).inspect(|copied| check_budgets(target, &copied.name))
}

fn foreseen(pool: &Pool, draft: Draft) -> Draft {
    Draft { outlook: outlook(pool, &draft, None, draft.checkpoint.as_ref()), ..draft }
}

fn has_roles(draft: &Draft) -> bool {
    matches!(draft.kind, Kind::Checkpoint | Kind::Model)
}

/// The pool and the cache, where they lie inside what is being stored.
fn own_folders(path: &Path, pool: &Pool, client: &Client) -> Result<Vec<(u64, u64)>> {
    let (root, mut inside) = (path.canonicalize()?, Vec::new());
    for (what, folder) in
        [("pool", pool.location().folder()), ("cache", pool.options().cache.as_deref())]
    {
        match folder.and_then(|folder| Path::canonicalize(folder).ok()) {
            Some(folder) if folder == root => {
                bail!("{} is the {what} itself; choose another folder", path.display())
            }
            Some(folder) if folder.starts_with(&root) => {
                (client.voice.note)(&format!("skipping {}, which is the {what}", folder.display()));
                inside.extend(folder.metadata().map(|metadata| (metadata.dev(), metadata.ino())));
            }
            _ => {}
        }
    }
    Ok(inside)
}
