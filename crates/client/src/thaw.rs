//! Reading what may be archived, and making that readable.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tender_lifecycle::{Frozen, Quote, Terms};
use tender_pool::{ArchiveSearch, Name, Pool, Ref, Selector, Version};
use tender_storage::{ErrorKind, Speed, Warmth};

use crate::bills::tier_json;
use crate::{Client, Usage, calling_run, typed, units};

/// The first pause between checks on a thaw. A check costs a request for each pack, and a thaw
/// takes from minutes to two days.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(15 * 60);

/// Some versions, and what of them is archived.
pub struct Thaw {
    pool: Pool,
    terms: Terms,
    name: Name,
    pub versions: Vec<Arc<Version>>,
    pub frozen: Frozen,
}

impl Thaw {
    /// Finds what to thaw. `text` is a ref or, with `all`, a name or a prefix.
    pub fn find(client: &Client, text: &str, all: bool) -> Result<Self> {
        let start = text.strip_suffix('/');
        let reference: Ref = typed(start.unwrap_or(text))?;
        let name = reference.name.clone();
        ensure!(all || start.is_none(), Usage(format!("{text} is not one version; add --all")));
        ensure!(
            !all || reference.selector == Selector::Newest,
            Usage(format!("--all takes a name; write {name}"))
        );
        let pool = client.open()?;
        let (state, terms) = (pool.state(), Terms::in_force(&pool)?);
        let versions = if all {
            let mut meant =
                state.names_under(text).filter(|(own, _)| own.is_within(&name)).peekable();
            ensure!(
                meant.peek().is_some(),
                "nothing is stored as {text}; `tender ls` lists the names"
            );
            meant.flat_map(|(_, history)| history.live().cloned()).collect()
        } else {
            vec![state.resolve(&reference)?]
        };
        let mut thaw = Self { pool, terms, name, versions, frozen: Frozen::default() };
        thaw.look()?;
        Ok(thaw)
    }

    fn look(&mut self) -> Result<()> {
        let wanted = Vec::from_iter(self.versions.iter().map(|version| &**version));
        self.frozen = Frozen::of(&self.pool, &wanted, ArchiveSearch::Everything)?;
        Ok(())
    }

    /// The quotes for one speed, or for all. Empty if nothing is frozen.
    pub fn quotes(&self, speed: Option<Speed>) -> Result<Vec<Quote<'_>>> {
        let all = || offers(&self.frozen, &self.terms);
        match speed {
            _ if self.frozen.bytes(Warmth::Frozen) == 0 => Ok(Vec::new()),
            None => Ok(all()),
            Some(speed) => match self.frozen.quote(&self.terms, speed, Timestamp::now()) {
                Some(quote) => Ok(vec![quote]),
                None => bail!("its archive has no {} thaw. {}", speed.as_str(), describe(&all())),
            },
        }
    }

    pub fn start(&mut self, client: &Client, speed: Speed, wait: bool) -> Result<()> {
        self.round(client, speed, wait)?;
        // A list of needs that was archived hides the packs, so a second round may follow the first.
        if self.frozen.is_empty() && self.versions.iter().any(|version| version.list_bytes() > 0) {
            self.look()?;
            self.round(client, speed, wait)?;
        }
        Ok(())
    }

    /// One round of thawing. Azure may drop a thaw that it had accepted, so what is still frozen is
    /// asked for again.
    fn round(&mut self, client: &Client, speed: Speed, wait: bool) -> Result<()> {
        let (mut pause, mut unrecorded) =
            (FIRST_PAUSE, self.frozen.order(&self.name, &self.terms, speed));
        while !self.frozen.is_empty() {
            self.frozen.start(&self.pool, &self.terms, speed)?;
            self.pool.record_thaws(std::mem::take(&mut unrecorded));
            self.frozen = std::mem::take(&mut self.frozen).again(&self.pool)?;
            if self.frozen.is_empty() || !wait {
                break;
            }
            let left = self.frozen.bytes(Warmth::Frozen) + self.frozen.bytes(Warmth::Thawing);
            (client.voice.note)(&format!("waiting for {}", units::bytes(left)));
            std::thread::sleep(pause);
            pause = PAUSE_MAX.min(pause * 2);
        }
        Ok(())
    }
}

fn offers<'a>(frozen: &Frozen, terms: &'a Terms) -> Vec<Quote<'a>> {
    let quotes =
        Speed::ALL.into_iter().filter_map(|speed| frozen.quote(terms, speed, Timestamp::now()));
    quotes.filter(|quote| quote.usd.is_some() || quote.speed == Speed::Standard).collect()
}

pub fn describe(quotes: &[Quote<'_>]) -> String {
    let Some(first) = quotes.first() else { return String::new() };
    let offer = |quote: &Quote<'_>| match quote.usd.zip(quote.takes) {
        Some((usd, takes)) => format!(
            "{} and up to {} at {} speed",
            units::usd(usd),
            units::seconds(takes.as_secs_f64()),
            quote.speed.as_str()
        ),
        None => "an unknown amount and time, since its price lists no thaw".into(),
    };
    format!(
        "A thaw for {} costs {}; reading it then costs {}. Estimated as {}.",
        units::count(first.days, "day"),
        Vec::from_iter(quotes.iter().map(offer)).join(", or "),
        units::usd(first.reading_usd),
        Vec::from_iter(first.prices.iter().map(|priced| priced.price.to_string())).join(" and "),
    )
}

pub fn quote_json(quote: &Quote<'_>) -> Value {
    json!({
        "speed": quote.speed.as_str(),
        "usd": quote.usd.map(|usd| usd.as_f64()),
        "seconds": quote.takes.map(|takes| takes.as_secs()),
        "reading_usd": quote.reading_usd.as_f64(),
        "days": quote.days,
        "basis": if quote.usd.is_some() { "estimated" } else { "unknown" },
        "prices": Vec::from_iter(quote.prices.iter().map(|priced| tier_json(priced))),
    })
}

/// Reads from a version, and records that. If it is archived, the error says what a thaw would
/// cost and take. With `is_whole`, that is found out before anything is read.
pub fn reading<T>(
    pool: &Pool,
    version: &Version,
    is_whole: bool,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    reading_unbilled(pool, version, is_whole, read).inspect(|_| pool.record_use(version))
}

/// Like [`reading`], but leaves the caller to call [`Pool::record_use`] afterwards.
pub(crate) fn reading_unbilled<T>(
    pool: &Pool,
    version: &Version,
    is_whole: bool,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let refusal = |search| {
        let frozen = match Frozen::of(&pool.reading(version), &[version], search) {
            // The whole version may be cached.
            Err(error) if error.storage_kind() == Some(ErrorKind::Unreachable) => return Ok(()),
            frozen => frozen?,
        };
        let [cold, thawing] = [Warmth::Frozen, Warmth::Thawing].map(|warmth| frozen.bytes(warmth));
        if cold > 0 {
            let offers = describe(&offers(&frozen, &Terms::in_force(pool)?));
            bail!(
                "{} of {version} is archived. {offers} Start one with `tender thaw {version}`",
                units::bytes(cold)
            );
        }
        match thawing {
            0 => Ok(()),
            _ => Err(anyhow!(
                "{} of {version} is still thawing; `tender thaw {version} --wait` returns when it is done",
                units::bytes(thawing)
            )),
        }
    };
    if is_whole {
        refusal(ArchiveSearch::ArchiveTiers)?;
    }
    pool.note_read(version, calling_run().as_ref());
    read().map_err(|error| match error.downcast_ref().and_then(tender_pool::Error::storage_kind) {
        Some(ErrorKind::Archived) => refusal(ArchiveSearch::Everything).err().unwrap_or(error),
        _ => error,
    })
}
