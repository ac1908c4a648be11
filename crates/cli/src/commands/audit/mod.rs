//! `tender audit`: price storage outside a pool, and find its waste.

mod csv;
mod digest;
mod files;
mod json;
mod page;
mod text;
mod wording;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use tender_audit::{
    DateOrder, Estimate, Findings, FolderId, GivenSource, Hints, Options, Rules, Sum, Survey,
    Totals,
};
use tender_client::locate;
use tender_cost::{Book, Price};
use tender_policy::{Encoding, Keep, parse_age, parse_bytes};
use tender_storage::Location;

use super::{Sheets, Usage};
use crate::context::Context;
use crate::terminal::{self, Bar};

#[derive(clap::Args)]
pub(crate) struct Audit {
    #[command(flatten)]
    scope: AuditOptions,
    /// How to print it
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "json", default_value = "table")]
    format: Sheets,
    /// Write the paths to delete: each ends in a zero byte, or as an array if FILE ends in .json
    #[arg(long, value_name = "FILE", help_heading = "Acting on it")]
    export: Option<PathBuf>,
    /// The findings to export [default: torn,old_checkpoints,old_optimizer,caches]
    #[arg(long = "export-only", value_name = "KIND", value_delimiter = ',', value_parser = wording::deletable, requires = "export", help_heading = "Acting on it")]
    only: Vec<tender_audit::Waste>,
    /// Write the paths of the cold files, to move, in the same form
    #[arg(long, value_name = "FILE", help_heading = "Acting on it")]
    export_cold: Option<PathBuf>,
    /// Write the bucket's lifecycle rules, with ones added for unfinished uploads and noncurrent versions
    #[arg(long, value_name = "FILE", help_heading = "Acting on it")]
    lifecycle: Option<PathBuf>,
    /// The rules that the bucket has, as JSON, or `none` [default: asked of the bucket]
    #[arg(long, value_name = "FILE", requires = "lifecycle", help_heading = "Acting on it")]
    existing: Option<PathBuf>,
    /// How long those rules let them stay
    #[arg(long, value_name = "DURATION", value_parser = files::days, default_value = "7d", help_heading = "Acting on it")]
    expire_after: u32,
}

/// What to look at, and what to take for waste.
#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct AuditOptions {
    /// A folder, a bucket URL, an inventory report or a saved listing; - reads one from standard input
    #[arg(value_name = "PATH", required = true)]
    sources: Vec<OsString>,
    /// What a source costs: dollars a month, as in 145/TB, or a listed name such as s3-standard; may be repeated
    #[arg(long, value_name = "[PATH=]PRICE")]
    price: Vec<String>,
    /// What a storage class costs; may be repeated
    #[arg(long, value_name = "CLASS=PRICE")]
    class_price: Vec<String>,
    /// The checkpoints of each run that are not waste
    #[arg(long, value_name = "RULE", default_value = "last=5,log")]
    keep: Keep,
    /// Those of them that need their optimizer state
    #[arg(long, value_name = "RULE", default_value = "last=2")]
    keep_optimizer: Keep,
    /// Count a Trainer's old checkpoints in a listing, though one of them may be its best
    #[arg(long)]
    ignore_best: bool,
    /// How long evaluation output, samples and logs are worth keeping
    #[arg(long, value_name = "DURATION", value_parser = parse_age, default_value = "30d")]
    keep_artifacts: SignedDuration,
    /// Take data for cold after this long without a write or a known read
    #[arg(long = "unread-for", value_name = "DURATION", value_parser = parse_age, default_value = "90d")]
    cold_after: SignedDuration,
    /// What the tier for cold data costs [default: the provider's next class]
    #[arg(long, value_name = "PRICE")]
    cold_price: Option<String>,
    /// Decline a move that takes longer than this to repay its fees
    #[arg(long, value_name = "DURATION", value_parser = parse_age, default_value = "365d")]
    pay_back_within: SignedDuration,
    /// How long the bucket keeps deleted objects, if its listing does not show them
    #[arg(long, value_name = "DURATION", value_parser = parse_age)]
    soft_delete: Option<SignedDuration>,
    /// The most to read from files, for headers and samples; 0 reads none
    #[arg(long, value_name = "SIZE", value_parser = cap, default_value = "4GB")]
    read: u64,
    /// Hash suspected duplicates in full, beyond --read
    #[arg(long)]
    confirm: bool,
    /// How many rows each table shows
    #[arg(long, value_name = "N", default_value = "5")]
    top: usize,
    /// How many levels down the table of folders goes
    #[arg(long, value_name = "N", default_value = "1")]
    depth: usize,
    /// The unit of sizes that are bare numbers: KiB for du, or B, MB, GiB and so on [default: B]
    #[arg(long, value_name = "UNIT", value_parser = size_unit, help_heading = "Reading a listing")]
    size_unit: Option<u64>,
    /// Whether a date such as 03/04/2026 has the day first (dmy) or the month (mdy)
    #[arg(long, value_name = "ORDER", value_parser = date_order, help_heading = "Reading a listing")]
    date_order: Option<DateOrder>,
    /// The encoding of a listing that has no byte order mark, such as windows-1252 or gbk [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding, help_heading = "Reading a listing")]
    encoding: Option<&'static Encoding>,
}

/// All that an audit found.
struct AuditResult<'a> {
    survey: &'a Survey,
    totals: Totals,
    findings: Findings,
    /// The folders' totals, each with whether it covers only the files directly in the folder.
    folders: Vec<(FolderId, bool, Sum)>,
    estimate: Result<Estimate, &'static str>,
}

impl AuditResult<'_> {
    fn notes(&self) -> impl Iterator<Item = &str> {
        const TRACES: &str = "reading other users' files renews their access times, so a later audit may not find them cold; keep this report, and use --read 0 or root to leave no trace";
        let notes =
            self.survey.notes.iter().chain(&self.survey.price_notes).chain(&self.findings.notes);
        notes.map(String::as_str).chain(self.survey.has_left_traces().then_some(TRACES))
    }
}

fn class_price(book: &Book, text: &str) -> Result<(String, Price), Usage> {
    let typed = text.split_once('=').ok_or("write a class and its price, such as COLD=4/TB".into());
    let priced = typed.and_then(|(class, price)| Ok((class.trim().into(), book.typed(price)?)));
    priced.map_err(|cause: String| Usage(format!("--class-price: {cause}")))
}

fn size_unit(text: &str) -> Result<u64, String> {
    let unit = text.trim().to_uppercase();
    let spellings = [
        unit.clone(),
        format!("1{unit}"),
        format!("1{unit}iB"),
        format!("{unit}iB"),
        format!("{unit}B"),
    ];
    let bytes = if unit.starts_with("BYTE") {
        Some(1)
    } else {
        spellings.iter().find_map(|own| parse_bytes(own).ok())
    };
    bytes.filter(|bytes| *bytes > 0).ok_or("write a unit such as B, KiB, MB or 512B".into())
}

fn date_order(text: &str) -> Result<DateOrder, String> {
    match &*text.trim().to_lowercase() {
        "dmy" => Ok(DateOrder::DayFirst),
        "mdy" => Ok(DateOrder::MonthFirst),
        _ => Err("write dmy or mdy".into()),
    }
}

fn encoding(text: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label(text.as_bytes())
        .ok_or("write one such as utf-16le, windows-1252 or gbk".into())
}

fn cap(text: &str) -> Result<u64, String> {
    if text.trim() == "0" { Ok(0) } else { parse_bytes(text).map_err(|error| error.0) }
}

pub(super) fn survey(places: Vec<GivenSource>, options: &Options) -> Result<Survey> {
    let bar = Bar::new("listing");
    Survey::of(places, options, &|bytes| _ = bar.progress.advance(bytes))
}

impl Audit {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let book = Book::of(&context.settings_if_any())?;
        let places = self.scope.places(&book)?;
        self.check_files(&places)?;
        self.scope.look(places, book, context, |report| {
            match if context.json { Sheets::Json } else { self.format } {
                Sheets::Json => terminal::json(&json::of(report)),
                Sheets::Csv => terminal::print(&csv::of(report)?),
                Sheets::Table => terminal::print(&text::of(report, self.scope.top)),
            }?;
            self.write_files(report)
        })
    }
}

impl AuditOptions {
    pub(super) fn page(&self, context: &Context) -> Result<tender_web::page::Page> {
        let book = Book::of(&context.settings_if_any())?;
        self.look(self.places(&book)?, book, context, |report| Ok(page::of(report, self.top)))
    }

    pub(super) fn has_source(&self, file: &Path) -> bool {
        self.sources.iter().any(|source| super::is_same_file(Path::new(source), file))
    }

    /// Runs the audit. `left_out` are folders that are accounted for elsewhere.
    pub(super) fn audit(
        &self,
        places: Vec<GivenSource>,
        book: Book,
        left_out: Vec<Vec<u8>>,
        context: &Context,
    ) -> Result<(Survey, Findings)> {
        let cold_price = self.cold_price.as_ref().map(|text| book.typed(text)).transpose();
        let rules = Rules {
            keep: self.keep.clone(),
            keep_optimizer: self.keep_optimizer.clone(),
            ignore_best: self.ignore_best,
            keep_artifacts: self.keep_artifacts,
            cold_after: self.cold_after,
            cold_price: cold_price.map_err(|cause| Usage(format!("--cold-price: {cause}")))?,
            pay_back_within: self.pay_back_within,
            soft_delete: self.soft_delete,
            confirm: self.confirm,
        };
        let class_prices = self.class_price.iter().map(|text| class_price(&book, text));
        let options = Options {
            layouts: context.layouts()?,
            class_prices: class_prices.collect::<Result<_, _>>()?,
            book,
            hints: Hints {
                size_unit: self.size_unit,
                date_order: self.date_order,
                encoding: self.encoding,
            },
            left_out,
            read_bytes: self.read,
            may_warm: false,
            now: Timestamp::now(),
        };
        let survey = survey(places, &options)?;
        let _bar = Bar::new("comparing");
        let findings = survey.findings(&rules)?;
        Ok((survey, findings))
    }

    fn look<T>(
        &self,
        places: Vec<GivenSource>,
        book: Book,
        context: &Context,
        show: impl FnOnce(&AuditResult<'_>) -> Result<T>,
    ) -> Result<T> {
        let (survey, findings) = self.audit(places, book, Vec::new(), context)?;
        let bar = Bar::new("sampling");
        let report = AuditResult {
            survey: &survey,
            totals: survey.totals(&findings.unlisted),
            findings,
            folders: survey.folders(self.depth),
            estimate: survey.estimate(),
        };
        drop(bar);
        show(&report)
    }

    pub(super) fn places(&self, book: &Book) -> Result<Vec<GivenSource>> {
        let location = |text: &std::ffi::OsStr| (text != "-").then(|| locate(text)).transpose();
        let place = |text: &OsString| Ok(GivenSource { location: location(text)?, price: None });
        let label = |location: &Option<Location>| {
            location.as_ref().map(|own| own.describe("").trim_end_matches('/').to_owned())
        };
        let mut places = self.sources.iter().map(place).collect::<Result<Vec<_>>>()?;
        let (own, common): (Vec<_>, Vec<_>) =
            self.price.iter().partition(|text| text.contains('='));
        if common.len() > 1 {
            return Err(Usage("--price is given twice; say which source each is for, as in --price /scratch=145/TB".into()).into());
        }
        for text in common.into_iter().chain(own) {
            let (source, typed) = text
                .rsplit_once('=')
                .map_or((None, &text[..]), |(source, typed)| (Some(source), typed));
            let (typed, meant) = (
                book.typed(typed).map_err(Usage)?,
                source.map(|source| location(source.as_ref())).transpose()?,
            );
            let mut chosen = places
                .iter_mut()
                .filter(|place| {
                    meant.as_ref().is_none_or(|meant| label(meant) == label(&place.location))
                })
                .peekable();
            if chosen.peek().is_none() {
                return Err(Usage(format!("--price {text} names none of the sources")).into());
            }
            chosen.for_each(|place| place.price = Some(typed.clone()));
        }
        Ok(places)
    }
}
