//! What every command is given: which pool, where this machine keeps things, and who is asking.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use serde::Deserialize;
use tender_layouts::Layouts;
use tender_policy::{TEXT_BYTES_MAX, decode_text, parse_toml};
use tender_pool::{Error, Options, PathContext, Pool, System};
use tender_storage::Location;

use crate::terminal;

pub(crate) const PROJECT_FILE: &str = "tender.toml";

pub(crate) struct Context {
    pool: Option<OsString>,
    pub(crate) json: bool,
}

/// `tender.toml`. Its paths start from its own folder.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Project {
    pool: Option<String>,
    cache: Option<String>,
    #[serde(default, rename = "layout")]
    layouts: Layouts,
    #[serde(skip)]
    folder: PathBuf,
}

impl Context {
    pub(crate) fn new(pool: Option<OsString>, json: bool) -> Self {
        Self { pool, json }
    }

    /// The pool that the user has named, if any.
    fn named(&self) -> Result<Option<Location>> {
        if let Some(text) = self.pool.clone().or_else(|| variable("TENDER_POOL")) {
            return locate(&text).map(Some);
        }
        let project = Project::find()?;
        let location = project.pool.map(|text| Location::parse(text, &project.folder)).transpose();
        location.with_context(|| project.folder.join(PROJECT_FILE).display().to_string())
    }

    pub(crate) fn location(&self) -> Result<Location> {
        match self.named()? {
            Some(location) => Ok(location),
            None => Ok(Location::Folder(
                user_folder("XDG_DATA_HOME", ".local/share", "TENDER_POOL")?.join("pool"),
            )),
        }
    }

    /// Only the default pool is made on first use: a mistyped location must not become an empty pool.
    pub(crate) fn open(&self) -> Result<Pool> {
        let store = tender_storage::open(&self.location()?)?;
        match Pool::open(store.clone(), self.options()?) {
            Err(Error::NoPool(_)) if self.named()?.is_none() => {
                terminal::note(&format!("made a pool in {}", store.location()));
                Ok(Pool::init(store, self.options()?)?.0)
            }
            opened => Ok(opened?),
        }
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let names = ["TENDER_OWNER", "USER", "LOGNAME"];
        let owner = names
            .into_iter()
            .find_map(variable)
            .map(|name| name.to_string_lossy().trim().to_owned());
        let owner = owner.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
        Ok(Options { cache: cache()?, ..Options::new(Arc::new(System(terminal::warn)), owner) })
    }

    pub(crate) fn layouts(&self) -> Result<Layouts> {
        Ok(Project::find()?.layouts)
    }

    pub(crate) fn spools(&self) -> Result<PathBuf> {
        match variable("TENDER_SPOOL") {
            Some(folder) => Ok(std::path::absolute(folder)?),
            None => {
                Ok(user_folder("XDG_STATE_HOME", ".local/state", "TENDER_SPOOL")?.join("spool"))
            }
        }
    }
}

impl Project {
    /// The nearest, here or above.
    fn find() -> Result<Self> {
        let here = std::env::current_dir().unwrap_or_default();
        let Some(folder) = here.ancestors().find(|folder| folder.join(PROJECT_FILE).is_file())
        else {
            return Ok(Self::default());
        };
        let path = folder.join(PROJECT_FILE);
        let project = parse_toml(&read_text(&path)?).with_context(|| path.display().to_string())?;
        Ok(Self { folder: folder.into(), ..project })
    }
}

fn cache() -> Result<Option<PathBuf>> {
    if let Some(folder) = variable("TENDER_CACHE") {
        return Ok(Some(std::path::absolute(folder)?));
    }
    let project = Project::find()?;
    match project.cache {
        Some(text) => match Location::parse(text, &project.folder)? {
            Location::Folder(folder) => Ok(Some(folder)),
            Location::Bucket(_) => Err(anyhow!(
                "{}: the cache must be a folder",
                project.folder.join(PROJECT_FILE).display()
            )),
        },
        None => Ok(user_folder("XDG_CACHE_HOME", ".cache", "TENDER_CACHE").ok()),
    }
}

/// A location typed on the command line.
pub(crate) fn locate(text: &OsStr) -> Result<Location> {
    Ok(Location::parse(text, &std::env::current_dir().unwrap_or_default())?)
}

/// A file that a person wrote, or standard input for `-`.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let reader: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path).at(path)?) };
    let mut bytes = Vec::new();
    reader.take(TEXT_BYTES_MAX as u64 + 1).read_to_end(&mut bytes).at(path)?;
    decode_text(&bytes).with_context(|| path.display().to_string())
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn user_folder(base: &str, under_home: &str, instead: &str) -> Result<PathBuf> {
    let base = variable(base).map(PathBuf::from).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(under_home)));
    base.map(|base| base.join("tender"))
        .ok_or_else(|| anyhow!("this user has no home folder; set {instead}"))
}
