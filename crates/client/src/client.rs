//! Which pool to use, where this machine keeps things, and who is asking.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::Deserialize;
use tender_layouts::Layouts;
use tender_policy::{Settings, parse_bytes, parse_toml, read_typed};
use tender_pool::{Error, Limits, Name, Options, PathContext, Pool, System};
use tender_storage::{Location, MemoryStore, Store, Zone, create_private_folder, limit_bandwidth};

use crate::Usage;
use crate::privacy::{is_for_a_group, named_cache, private};

pub const PROJECT_FILE: &str = "tender.toml";

/// Where to tell the user things.
#[derive(Clone, Copy)]
pub struct Voice {
    pub note: fn(&str),
    pub warn: fn(&str),
}

pub struct Client {
    pool: Option<OsString>,
    pub(crate) voice: Voice,
}

/// `tender.toml`. Its paths start from its own folder.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Project {
    pool: Option<String>,
    cache: Option<String>,
    cache_size: Option<String>,
    zone: Option<String>,
    memory: Option<String>,
    bandwidth: Option<String>,
    #[serde(default, rename = "layout")]
    layouts: Layouts,
    #[serde(skip)]
    folder: PathBuf,
}

impl Client {
    pub fn new(pool: Option<OsString>, voice: Voice) -> Self {
        Self { pool, voice }
    }

    /// The pool that the user has named, if any.
    pub fn named(&self) -> Result<Option<Location>> {
        match (&self.pool, variable("TENDER_POOL")) {
            (Some(text), _) => locate(text).map(Some),
            (None, Some(text)) => from_here(&text).map(Some).context("TENDER_POOL"),
            (None, None) => self.saved(),
        }
    }

    /// The pool that `tender.toml` names.
    pub fn saved(&self) -> Result<Option<Location>> {
        let project = Project::find()?;
        let location = project.pool.map(|text| Location::parse(text, &project.folder)).transpose();
        location.with_context(|| project.folder.join(PROJECT_FILE).display().to_string())
    }

    pub fn location(&self) -> Result<Location> {
        match self.named()? {
            Some(location) => Ok(location),
            None => Ok(Location::Folder(
                user_folder("XDG_DATA_HOME", ".local/share", "TENDER_POOL")?.join("pool"),
            )),
        }
    }

    pub fn open(&self) -> Result<Pool> {
        self.open_by(Pool::open, self.options()?)
    }

    /// Opens the pool to look at. If the default pool is not made yet, an empty one in memory
    /// stands in.
    pub fn open_to_look(&self) -> Result<Pool> {
        if self.named()?.is_none() && !self.location()?.folder().is_some_and(Path::exists) {
            Ok(Pool::init(
                Arc::new(MemoryStore::default()),
                Options::new(Arc::new(System(self.voice.warn)), String::new()),
            )?
            .0)
        } else {
            self.open()
        }
    }

    /// The pool's settings, or else the defaults. For a command that needs no pool, but uses its
    /// prices if there is one.
    pub fn settings_if_any(&self) -> Settings {
        let read = || {
            let location = self.location()?;
            if location.folder().is_some_and(|folder| !folder.exists()) {
                return Ok(Settings::default());
            }
            match Pool::open(tender_storage::open(&location)?, self.options_to_look()?) {
                Err(Error::NoPool(_)) => Ok(Settings::default()),
                pool => Ok::<_, anyhow::Error>(Settings::parse(&pool?.state().settings)?),
            }
        };
        read().unwrap_or_else(|error| {
            (self.voice.warn)(&format!(
                "using list prices, since the pool's own could not be read: {error:#}"
            ));
            Settings::default()
        })
    }

    /// Opens the pool to read, and goes on with what is cached if it is out of reach.
    pub fn open_to_read(&self) -> Result<Pool> {
        self.open_by(Pool::open_to_read, self.options()?)
    }

    /// Opens the pool for a zone's server, which must ask no zone server, since that might be
    /// itself.
    pub fn open_to_serve(&self) -> Result<Pool> {
        self.open_by(Pool::open_to_read, Options { zone: None, ..self.options()? })
    }

    /// Opens the pool with `open`. Only the default pool is made on first use: a mistyped location
    /// must not become an empty pool.
    fn open_by(
        &self,
        open: fn(Arc<dyn Store>, Options) -> tender_pool::Result<Pool>,
        options: Options,
    ) -> Result<Pool> {
        let (location, is_default) = (self.location()?, self.named()?.is_none());
        self.make_private_if_default(&location)?;
        let store = tender_storage::open(&location)?;
        match if is_default { Pool::open } else { open }(store.clone(), options.clone()) {
            Err(Error::NoPool(_)) if is_default => {
                (self.voice.note)(&format!("made a pool in {}", store.location()));
                Ok(Pool::init(store, options)?.0)
            }
            opened => Ok(opened?),
        }
        .inspect(|pool| pool.work_for(calling_run()))
    }

    /// Closes the default pool to other users. Nobody chose to share it, unless they set it up for
    /// a group.
    pub fn make_private_if_default(&self, location: &Location) -> Result<()> {
        let default =
            user_folder("XDG_DATA_HOME", ".local/share", "").ok().map(|own| own.join("pool"));
        match location.folder().filter(|folder| Some(*folder) == default.as_deref()) {
            Some(folder) if !is_for_a_group(folder) => {
                Ok(create_private_folder(folder).at(folder)?)
            }
            _ => Ok(()),
        }
    }

    pub fn options(&self) -> Result<Options> {
        let cache =
            cache_place()?.and_then(
                |(folder, is_named)| if is_named { named_cache(&folder) } else { private(folder) },
            );
        Ok(Options { cache, ..self.options_to_look()? })
    }

    /// The options for a command that puts nothing in the cache, which is therefore not made.
    pub fn options_to_look(&self) -> Result<Options> {
        let names = ["TENDER_OWNER", "USER", "LOGNAME"];
        let owner = names
            .into_iter()
            .find_map(variable)
            .map(|name| name.to_string_lossy().trim().to_owned());
        let owner = owner.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
        let token =
            variable("TENDER_ZONE_TOKEN").map(|token| token.to_string_lossy().trim().into());
        let authority =
            variable("TENDER_ZONE_CA").map(|path| tender_storage::from_home(path.as_ref()));
        limit_bandwidth(setting("TENDER_BANDWIDTH", |project| project.bandwidth, parse_bandwidth)?);
        let memory_bytes = setting("TENDER_MEMORY", |project| project.memory, parse_memory)?;
        let limits = Limits::default();
        Ok(Options {
            limits: Limits { memory_bytes: memory_bytes.unwrap_or(limits.memory_bytes), ..limits },
            cache: cache_place()?.map(|(folder, _)| folder),
            cache_bytes: setting(
                "TENDER_CACHE_SIZE",
                |project| project.cache_size,
                |text| Ok(parse_bytes(text)?),
            )?,
            zone: setting(
                "TENDER_ZONE",
                |project| project.zone,
                |urls| Ok(Zone::new(urls, token, authority.as_deref())?.into()),
            )?,
            ..Options::new(Arc::new(System(self.voice.warn)), owner)
        })
    }

    pub fn layouts(&self) -> Result<Layouts> {
        Ok(Project::find()?.layouts)
    }

    pub(crate) fn state_folder(&self) -> Result<PathBuf> {
        user_folder("XDG_STATE_HOME", ".local/state", "XDG_STATE_HOME")
    }

    pub fn spools(&self) -> Result<PathBuf> {
        match variable("TENDER_SPOOL") {
            Some(folder) => Ok(std::path::absolute(folder)?),
            None => {
                Ok(user_folder("XDG_STATE_HOME", ".local/state", "TENDER_SPOOL")?.join("spool"))
            }
        }
    }
}

impl Project {
    /// Reads the nearest `tender.toml`, in this folder or above.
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

/// A setting from an environment variable, or else from `tender.toml`.
fn setting<T>(
    name: &str,
    field: fn(Project) -> Option<String>,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    let (text, place) = match variable(name) {
        Some(text) => (Some(text.to_string_lossy().into()), name.into()),
        None => {
            let project = Project::find()?;
            let place = project.folder.join(PROJECT_FILE).display().to_string();
            (field(project), place)
        }
    };
    text.as_deref().map(parse).transpose().context(place)
}

fn parse_memory(text: &str) -> Result<u64> {
    let bytes = parse_bytes(text)?;
    ensure!(bytes >= 128_000_000, "{text:?} is too little; Tender needs 128MB or more");
    Ok(bytes)
}

/// Parses bytes a second, written as `100MB/s` or `100MB`.
fn parse_bandwidth(text: &str) -> Result<u64> {
    let bytes = parse_bytes(text.trim().trim_end_matches("/s"))
        .with_context(|| format!("{text:?} is not a rate in bytes, such as \"100MB/s\""))?;
    ensure!(bytes >= 100_000, "{text:?} is too little; requests would time out below 100kB/s");
    Ok(bytes)
}

/// The cache's folder, and whether the user has named it.
fn cache_place() -> Result<Option<(PathBuf, bool)>> {
    if let Some(folder) = variable("TENDER_CACHE") {
        return Ok(Some((std::path::absolute(folder)?, true)));
    }
    let project = Project::find()?;
    match project.cache {
        Some(text) => match Location::parse(text, &project.folder)? {
            Location::Folder(folder) => Ok(Some((folder, true))),
            Location::Bucket(_) => Err(anyhow!(
                "{}: the cache must be a folder",
                project.folder.join(PROJECT_FILE).display()
            )),
        },
        None => Ok(user_folder("XDG_CACHE_HOME", ".cache", "TENDER_CACHE")
            .ok()
            .map(|folder| (folder, false))),
    }
}

/// A location typed on the command line.
pub fn locate(text: &OsStr) -> Result<Location> {
    Ok(from_here(text).map_err(|error| Usage(error.to_string()))?)
}

fn from_here(text: &OsStr) -> tender_storage::Result<Location> {
    Location::parse(text, &std::env::current_dir().unwrap_or_default())
}

/// Reads a file that a person wrote, or standard input for `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let reader: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path).at(path)?) };
    read_typed(reader).with_context(|| path.display().to_string())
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

/// The run whose job this process is part of.
pub fn calling_run() -> Option<Name> {
    std::env::var("TENDER_RUN").ok()?.parse().ok()
}
