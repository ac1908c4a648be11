use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use tender_layouts::Layouts;
use tender_pool::{Draft, FolderSource, Kind, Name, Pool, Ref};

use super::ls;
use super::settings::DeltasFlag;
use crate::context::Context;
use crate::terminal::{self, Bar};

#[derive(clap::Args)]
pub(crate) struct Put {
    /// A folder or a file
    path: PathBuf,
    name: Name,
    /// [default: checkpoint for one that Tender recognises, else the last version's, else dataset]
    #[arg(long, value_parser = kinds())]
    kind: Option<Kind>,
    /// The training step that it is from
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// A version to share data with and take differences from [default: the newest of that name]
    #[arg(long, value_name = "REF")]
    base: Option<Ref>,
    #[command(flatten)]
    deltas: DeltasFlag,
    /// Store what symbolic links lead to, instead of the links
    #[arg(long)]
    follow_links: bool,
    /// Read every file, even those that look unchanged since the last put
    #[arg(long)]
    reread: bool,
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.map(Kind::as_str)).try_map(|name| {
        Kind::ALL.into_iter().find(|kind| kind.as_str() == name).ok_or("not a kind")
    })
}

impl Put {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let source =
            FolderSource::new(&self.path, Timestamp::now())?.following_links(self.follow_links);
        let pool = context.open()?;
        let layouts = context.layouts()?;
        let draft = self.draft(&pool, &layouts)?;
        let path = draft.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.path);
        let source = match draft.kind {
            Kind::Checkpoint | Kind::Model => {
                source.with_roles(|file| tender_run::role_of(&layouts, path, file))
            }
            _ => source,
        };
        let own = self.own_folders(&pool)?;
        let source = source.keeping(|_, metadata| !own.contains(&(metadata.dev(), metadata.ino())));
        let version =
            pool.put(&source, &draft, &Bar::new(&format!("storing {}", self.name)).progress)?;
        source.warnings().iter().for_each(|warning| terminal::warn(warning));
        ls::report_stored(context, &pool, &version)
    }

    fn draft(&self, pool: &Pool, layouts: &Layouts) -> Result<Draft> {
        let state = pool.state();
        let recognised = tender_run::describe(&self.path, layouts.clone());
        let last = state
            .names
            .get(&self.name)
            .and_then(|history| history.live().next_back())
            .map(|version| version.kind);
        let is_checkpoint =
            self.step.is_some() || recognised.as_ref().is_some_and(|(_, found)| found.resumable);
        let kind = self
            .kind
            .or(is_checkpoint.then_some(Kind::Checkpoint))
            .or(last)
            .unwrap_or(Kind::Dataset);
        let (step, checkpoint) = recognised.filter(|_| kind == Kind::Checkpoint).unzip();
        let base = self.base.as_ref().map(|base| state.resolve(base)).transpose()?;
        let named = base
            .as_ref()
            .filter(|base| base.name != self.name)
            .map(|base| base.adapts.clone().unwrap_or(base.id()));
        let draft = Draft {
            step: self.step.or(step.flatten()),
            adapts: tender_run::adapter_in(pool, &self.path).and_then(|found| named.or(found)),
            base,
            deltas: self.deltas.in_force(pool),
            reread: self.reread,
            checkpoint,
            ..Draft::new(self.name.clone(), kind)
        };
        Ok(Draft {
            outlook: tender_lifecycle::outlook(pool, &draft, None, draft.checkpoint.as_ref()),
            ..draft
        })
    }

    /// The pool and the cache, where they lie inside what is being stored.
    fn own_folders(&self, pool: &Pool) -> Result<Vec<(u64, u64)>> {
        let (root, mut inside) = (self.path.canonicalize()?, Vec::new());
        for (what, folder) in
            [("pool", pool.location().folder()), ("cache", pool.options().cache.as_deref())]
        {
            let _ = folder.filter(|_| what == "cache").map(std::fs::create_dir_all);
            match folder.and_then(|folder| Path::canonicalize(folder).ok()) {
                Some(folder) if folder == root => {
                    bail!("{} is the {what} itself; choose another folder", self.path.display())
                }
                Some(folder) if folder.starts_with(&root) => {
                    terminal::note(&format!("skipping {}, which is the {what}", folder.display()));
                    inside
                        .extend(folder.metadata().map(|metadata| (metadata.dev(), metadata.ino())));
                }
                _ => {}
            }
        }
        Ok(inside)
    }
}
