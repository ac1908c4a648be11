use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use serde_json::{Value, json};
use tender_lifecycle::{Frozen, Quote, Terms};
use tender_pool::{Name, Pool, Ref, Search, Selector, Version};
use tender_storage::{ErrorKind, Speed, Warmth};

use super::Usage;
use crate::context::Context;
use crate::terminal::{self, say, units};

/// Asking costs a request for each pack, and a thaw takes from minutes to two days.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_MAX: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
pub(crate) struct Thaw {
    /// A version; or with --all a name, or the start of some names, ending in '/'
    #[arg(value_name = "REF")]
    reference: String,
    /// Every version of a name and of the names below it, such as a whole run
    #[arg(long)]
    all: bool,
    /// A quicker thaw costs more
    #[arg(long, value_parser = speeds(), default_value = "standard")]
    speed: Speed,
    /// Return only when it can be read
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Only say what each speed would cost and take
    #[arg(long)]
    dry_run: bool,
}

fn speeds() -> impl TypedValueParser<Value = Speed> {
    PossibleValuesParser::new(Speed::ALL.map(Speed::as_str)).try_map(|name| {
        Speed::ALL.into_iter().find(|speed| speed.as_str() == name).ok_or("not a speed")
    })
}

impl Thaw {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let typed = self.reference.trim();
        let start = typed.strip_suffix('/');
        let reference = start.unwrap_or(typed).parse::<Ref>();
        let reference = reference.map_err(|error| Usage(error.to_string()))?;
        let name = &reference.name;
        if start.is_some() && !self.all {
            return Err(Usage(format!("{typed} is not one version; add --all")).into());
        }
        if self.all && reference.selector != Selector::Newest {
            return Err(Usage(format!("--all takes a name; write {name}")).into());
        }
        let pool = context.open()?;
        let (state, terms) = (pool.state(), Terms::in_force(&pool)?);
        let (version, versions) = if self.all {
            let mut meant =
                state.names_under(typed).filter(|(own, _)| own.is_within(name)).peekable();
            ensure!(
                meant.peek().is_some(),
                "nothing is stored as {typed}; `tender ls` lists the names"
            );
            let versions = meant.flat_map(|(_, history)| history.live().cloned());
            (format!("{typed} --all"), versions.collect())
        } else {
            state.resolve(&reference).map(|version| (version.to_string(), vec![version]))?
        };
        let wanted = Vec::from_iter(versions.iter().map(|version| &**version));
        let mut frozen = Frozen::of(&pool, &wanted, Search::Everything)?;
        let what = if self.all { typed.to_string() } else { version.clone() };
        let quotes = match frozen.quote(&terms, self.speed, Timestamp::now()) {
            _ if frozen.bytes(Warmth::Frozen) == 0 => Vec::new(),
            _ if self.dry_run => offers(&frozen, &terms),
            Some(quote) => vec![quote],
            None => bail!(
                "its archive has no {} thaw. {}",
                self.speed.as_str(),
                describe(&offers(&frozen, &terms))
            ),
        };
        let asked = frozen.bytes(Warmth::Frozen);
        if !context.json && asked > 0 {
            let doing = if self.dry_run { "is archived" } else { "is to be thawed" };
            say!("{} of {what} {doing}. {}", units::bytes(asked), describe(&quotes))?;
        }
        if !self.dry_run {
            // A list of needs that was archived hides the packs, so a second round may follow the first.
            for _ in 0..2 {
                if frozen.is_empty() {
                    break;
                }
                frozen = self.thaw(&pool, &terms, name, frozen)?;
                if !frozen.is_empty() || wanted.iter().all(|version| version.list_bytes() == 0) {
                    break;
                }
                frozen = Frozen::of(&pool, &wanted, Search::Everything)?;
            }
        }
        let [frozen_bytes, thawing_bytes] =
            [Warmth::Frozen, Warmth::Thawing].map(|warmth| frozen.bytes(warmth));
        match () {
            _ if context.json => terminal::json(&json!({
                "refs": Vec::from_iter(versions.iter().map(ToString::to_string)),
                "readable": frozen.is_empty(),
                "frozen_bytes": frozen_bytes,
                "thawing_bytes": thawing_bytes,
                "quotes": Vec::from_iter(quotes.iter().map(to_json)),
            })),
            _ if frozen.is_empty() => say!("{what} can be read"),
            _ if thawing_bytes > 0 => say!(
                "{} is thawing; `tender thaw {version} --wait` returns when it is done",
                units::bytes(thawing_bytes)
            ),
            _ => Ok(()),
        }
    }

    /// Azure may drop a thaw that it had accepted, so what is still frozen is asked for again.
    fn thaw(&self, pool: &Pool, terms: &Terms, name: &Name, mut frozen: Frozen) -> Result<Frozen> {
        let (mut pause, mut unrecorded) = (FIRST_PAUSE, frozen.order(name, terms, self.speed));
        loop {
            frozen.start(pool, terms, self.speed)?;
            pool.record_thaws(std::mem::take(&mut unrecorded));
            frozen = frozen.again(pool)?;
            if frozen.is_empty() || !self.wait {
                return Ok(frozen);
            }
            terminal::note(&format!(
                "waiting for {}",
                units::bytes(frozen.bytes(Warmth::Frozen) + frozen.bytes(Warmth::Thawing))
            ));
            std::thread::sleep(pause);
            pause = PAUSE_MAX.min(pause * 2);
        }
    }
}

fn offers<'a>(frozen: &Frozen, terms: &'a Terms) -> Vec<Quote<'a>> {
    let quotes =
        Speed::ALL.into_iter().filter_map(|speed| frozen.quote(terms, speed, Timestamp::now()));
    quotes.filter(|quote| quote.usd.is_some() || quote.speed == Speed::Standard).collect()
}

fn describe(quotes: &[Quote<'_>]) -> String {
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

fn to_json(quote: &Quote<'_>) -> Value {
    json!({
        "speed": quote.speed.as_str(),
        "usd": quote.usd.map(|usd| usd.as_f64()),
        "seconds": quote.takes.map(|takes| takes.as_secs()),
        "reading_usd": quote.reading_usd.as_f64(),
        "days": quote.days,
        "basis": if quote.usd.is_some() { "estimated" } else { "unknown" },
        "prices": Vec::from_iter(quote.prices.iter().map(|priced| super::prices::of_tier(priced))),
    })
}

/// Reads from a version, and records that. If it is archived, the error says what a thaw would
/// cost and take. With `is_whole`, that is found out before anything is read.
pub(super) fn reading<T>(
    pool: &Pool,
    version: &Version,
    is_whole: bool,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let refusal = |search| {
        let frozen = match Frozen::of(&pool.reading(version), &[version], search) {
            // It may all be cached.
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
        refusal(Search::ArchiveTiers)?;
    }
    pool.note_read(version, tender_client::calling_run().as_ref());
    let read = read().inspect(|_| pool.record_use(version));
    read.map_err(|error| match error.downcast_ref().and_then(tender_pool::Error::storage_kind) {
        Some(ErrorKind::Archived) => refusal(Search::Everything).err().unwrap_or(error),
        _ => error,
    })
}
