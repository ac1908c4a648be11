//! Storing a folder, a file, a bucket's objects or a Hub repository.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use jiff::Timestamp;
use tender_lifecycle::Terms;
use tender_policy::Deltas as Choice;
use tender_pool::{
    Checkpoint, Deltas, Draft, FolderSource, Kind, Links, Name, Pool, Progress, Ref, RemoteSource,
    Role, Version,
};
use tender_storage::{HubUrl, Location, Origin, Repository};

use crate::{Client, Usage, locate};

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
}

/// Settings that cannot be read are no reason to leave data unstored.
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
    /// `open` is called once the source is known to be there.
    pub fn execute(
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
        let (pool, layouts) = (open()?, client.layouts()?);
        let draft =
            foreseen(&pool, Draft { source: Some(source), ..self.draft(&pool, kind, None)? });
        let role_of = |file: &[u8]| {
            if has_roles(&draft) {
                tender_checkpoints::role_of(&layouts, "", file)
            } else {
                Role::Other
            }
        };
        let version = pool.put(&RemoteSource::new(origin, role_of)?, &draft, progress)?;
        Ok((pool, version))
    }

    fn store_local(
        &self,
        path: &Path,
        client: &Client,
        open: impl FnOnce() -> Result<Pool>,
        progress: &Progress,
    ) -> Result<(Pool, Arc<Version>)> {
        let links = if self.follow_links { Links::All } else { Links::ToHubBlobs };
        let source = FolderSource::new(path, Timestamp::now())?.following(links);
        let (pool, layouts) = (open()?, client.layouts()?);
        let draft = self.draft(&pool, None, tender_checkpoints::describe(path, layouts.clone()))?;
        let named = (draft.base.as_ref().filter(|base| base.name != self.name))
            .map(|base| base.adapts.clone().unwrap_or(base.id()));
        let adapts =
            tender_checkpoints::adapter_in(&pool, path, &[]).and_then(|found| named.or(found));
        let draft = foreseen(&pool, Draft { adapts, ..draft });
        let own_path = draft.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.path);
        let source = match has_roles(&draft) {
            true => source.with_roles(|file| tender_checkpoints::role_of(&layouts, own_path, file)),
            false => source,
        };
        let own = own_folders(path, &pool, client)?;
        let source = source.keeping(|_, metadata| !own.contains(&(metadata.dev(), metadata.ino())));
        let version = pool.put(&source, &draft, progress)?;
        source.warnings().iter().for_each(|warning| pool.warn(warning));
        Ok((pool, version))
    }

    /// `evident` is the kind that the source says it is.
    fn draft(
        &self,
        pool: &Pool,
        evident: Option<Kind>,
        recognised: Option<(Option<u64>, Checkpoint)>,
    ) -> Result<Draft> {
        let state = pool.state();
        let last = state.names.get(&self.name).and_then(|history| history.live().next_back());
        let is_checkpoint =
            self.step.is_some() || recognised.as_ref().is_some_and(|(_, found)| found.resumable);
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
            .or((!self.derived_from.is_empty()).then_some(Kind::Derived))
            .or(evident)
            .or(last.map(|version| version.kind))
            .unwrap_or(Kind::Dataset);
        let (step, checkpoint) = recognised.filter(|_| kind == Kind::Checkpoint).unzip();
        let parents = self.derived_from.iter().map(|parent| Ok(state.resolve(parent)?.id()));
        Ok(Draft {
            step: self.step.or(step.flatten()),
            base: self.base.as_ref().map(|base| state.resolve(base)).transpose()?,
            derived_from: parents.collect::<Result<_>>()?,
            deltas: deltas_in_force(pool, self.deltas),
            reread: self.reread,
            checkpoint,
            ..Draft::new(self.name.clone(), kind)
        })
    }
}

fn foreseen(pool: &Pool, draft: Draft) -> Draft {
    Draft {
        outlook: tender_lifecycle::outlook(pool, &draft, None, draft.checkpoint.as_ref()),
        ..draft
    }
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
