//! A place to keep bytes: its price, its speed and its size.

use tender_cost::{Book, Price};
use tender_policy::{HOME, Invalid, did_you_mean};

use crate::input::InputReader;
use crate::{DAY, GIB};

const TIERS_MAX: usize = 16;
const TIB: f64 = 1024.0 * GIB;

#[derive(Debug, Clone)]
pub(crate) struct PlannedTier {
    pub(crate) name: String,
    pub(crate) cost: Cost,
    pub(crate) redundancy: f64,
    pub(crate) licence: f64,
    pub(crate) staff: f64,
    pub(crate) size: Option<f64>,
    pub(crate) fill: f64,
    /// The tier's write rate. Like `read` and `per_node`, it is infinite where nothing limits it.
    pub(crate) write: f64,
    pub(crate) read: f64,
    pub(crate) per_node: f64,
    pub(crate) latency: f64,
    pub(crate) per_save: f64,
    pub(crate) is_local: bool,
    pub(crate) soft_delete: f64,
    /// The throughput that the tier is to be sized for.
    pub(crate) throughput: Option<f64>,
    /// Whether the tier's whole size is paid for. `provisioned` is that size, once it is known.
    pub(crate) is_provisioned: bool,
    pub(crate) provisioned: Option<f64>,
    pub(crate) drives: Option<DriveSet>,
    pub(crate) url: Option<String>,
    pub(crate) class: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) enum Cost {
    Listed { name: String, price: Box<Price>, is_given: bool },
    PerTb(f64),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct DriveSet {
    pub(crate) size: Option<f64>,
    pub(crate) count: Option<f64>,
    pub(crate) failures_per_year: f64,
    pub(crate) rebuild: Option<f64>,
    pub(crate) repair_usd: f64,
}

/// A managed Lustre, whose speed comes with its size.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lustre {
    rate_per_tib: f64,
    is_google: bool,
}

impl Lustre {
    /// The names of the Lustre prices of a bucket's provider, given the name of the bucket's price.
    pub(crate) fn beside(bucket: &str) -> [String; 4] {
        let provider = if bucket.starts_with("gcs-") { "google" } else { "fsx" };
        [125, 250, 500, 1000].map(|speed| format!("{provider}-lustre-{speed}"))
    }

    pub(crate) fn of(price: &str) -> Option<Self> {
        let (provider, speed) = price.split_once("-lustre-")?;
        let speed = if speed == "scratch" { 200.0 } else { speed.parse().ok()? };
        Some(Self { rate_per_tib: speed * 1e6, is_google: provider == "google" })
    }

    pub(crate) fn bytes_for(self, rate: f64) -> f64 {
        rate / self.rate_per_tib * TIB
    }

    pub(crate) fn rate_of(self, bytes: f64) -> f64 {
        bytes / TIB * self.rate_per_tib
    }

    /// The smallest size that is sold and holds this much.
    pub(crate) fn size_for(self, bytes: f64) -> f64 {
        GIB * match bytes / GIB {
            gib if self.is_google => gib.ceil().max(9e12 / self.rate_per_tib),
            ..=1200.0 => 1200.0,
            gib => (gib / 2400.0).ceil() * 2400.0,
        }
    }
}

impl Cost {
    pub(crate) fn listed(
        reader: &InputReader<'_>,
        name: &str,
        is_given: bool,
    ) -> Result<Self, Invalid> {
        let name = name.to_lowercase();
        let price = Book::of(&reader.inputs.settings)?.get(&name).map_err(Invalid)?.clone().into();
        Ok(Self::Listed { name, price, is_given })
    }

    pub(crate) fn is_bucket(&self) -> bool {
        let is_files =
            |name: &str| ["lustre", "efs", "ebs", "cfs"].iter().any(|word| name.contains(word));
        matches!(self, Self::Listed { name, .. } if !is_files(name))
    }
}

impl PlannedTier {
    pub(crate) fn new(name: &str, cost: Cost, fill: f64) -> Self {
        Self {
            name: name.into(),
            is_provisioned: matches!(&cost, Cost::Listed { name, .. } if Lustre::of(name).is_some()),
            cost,
            redundancy: 1.0,
            licence: 0.0,
            staff: 0.0,
            size: None,
            fill,
            write: f64::INFINITY,
            read: f64::INFINITY,
            per_node: f64::INFINITY,
            latency: 0.0,
            per_save: 0.0,
            is_local: false,
            soft_delete: 0.0,
            throughput: None,
            provisioned: None,
            drives: None,
            url: None,
            class: None,
        }
    }

    pub(super) fn read_all(reader: &InputReader<'_>) -> Result<Vec<Self>, Invalid> {
        let others = reader.inputs.names("tier").into_iter().filter(|name| *name != HOME);
        let names = Vec::from_iter([HOME].into_iter().chain(others));
        if names.len() > TIERS_MAX {
            return Err(Invalid(format!("a plan can have {TIERS_MAX} tiers")));
        }
        names.into_iter().map(|name| Self::read(reader, name)).collect()
    }

    fn read(reader: &InputReader<'_>, name: &str) -> Result<Self, Invalid> {
        let key = |field: &str| format!("tier.{name}.{field}");
        let (has, maybe) =
            (|field| reader.inputs.has(&key(field)), |field| reader.maybe(&key(field)));
        let fault = |cause: &str| Err(Invalid(format!("tier.{name}: {cause}")));
        if name.len() > 64
            || name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
        {
            return fault("a tier's name has up to 64 letters, digits, '-' and '_'");
        }
        let cost = match maybe("usd_per_tb_month") {
            Some(_) if has("price") => {
                return fault("it has two prices; keep either price or usd_per_tb_month");
            }
            Some(usd) => Cost::PerTb(usd),
            None if has("redundancy") || has("licence_per_tb_month") => {
                return fault(
                    "redundancy and licence_per_tb_month are for a tier of your own; add usd_per_tb_month",
                );
            }
            None if name != HOME && !has("price") => {
                return fault("it has no price; add price or usd_per_tb_month");
            }
            None => {
                Cost::listed(reader, &reader.text_or(&key("price"), Book::DEFAULT), has("price"))
                    .map_err(|cause| Invalid(format!("{}: {cause}", key("price"))))?
            }
        };
        let drives = (has("drive") || has("drives")).then(|| DriveSet {
            size: maybe("drive").filter(|size| *size > 0.0),
            count: maybe("drives"),
            failures_per_year: reader.number(&key("drive_failures")),
            rebuild: maybe("rebuild").or_else(|| Some(maybe("drive")? / maybe("rebuild_rate")?)),
            repair_usd: reader.number(&key("repair")),
        });
        let is_own = matches!(cost, Cost::PerTb(_));
        Ok(Self {
            redundancy: if is_own { reader.number(&key("redundancy")) } else { 1.0 },
            licence: maybe("licence_per_tb_month").unwrap_or(0.0),
            staff: maybe("staff_per_month").unwrap_or(0.0),
            size: maybe("size").or(drives.and_then(|drives| Some(drives.size? * drives.count?))),
            write: maybe("write").unwrap_or(f64::INFINITY),
            read: maybe("read").unwrap_or(f64::INFINITY),
            per_node: if cost.is_bucket() && !has("write") && !has("read") {
                reader.number("option.bucket.rate")
            } else {
                f64::INFINITY
            },
            latency: maybe("latency").unwrap_or(0.0),
            is_local: reader.is(&key("local")),
            soft_delete: match &cost {
                Cost::Listed { name, .. } if name.starts_with("gcs-") => {
                    reader.number_or(&key("soft_delete"), || 7.0 * DAY)
                }
                _ => maybe("soft_delete").unwrap_or(0.0),
            },
            throughput: maybe("throughput"),
            drives,
            url: reader.text(&key("url")),
            class: reader.text(&key("class")),
            ..Self::new(name, cost, reader.number(&key("fill")))
        })
    }

    /// The index of the tier that a key names.
    pub(super) fn named(
        reader: &InputReader<'_>,
        key: &str,
        tiers: &[Self],
    ) -> Result<Option<usize>, Invalid> {
        // With one tier there is no choice to show.
        let name = (tiers.len() > 1 || reader.inputs.has(key)).then(|| reader.text(key)).flatten();
        let place = |name: String| {
            let hint = did_you_mean(&name, tiers.iter().map(|tier| tier.name.as_str()));
            let fault = Invalid(format!(
                "{key}: there is no tier {name:?}; add a [tier.{name}] table{hint}"
            ));
            tiers.iter().position(|tier| tier.name == name).ok_or(fault)
        };
        name.map(place).transpose()
    }

    pub(crate) fn price(&self) -> Option<&Price> {
        if let Cost::Listed { price, .. } = &self.cost { Some(price) } else { None }
    }

    pub(crate) fn lustre(&self) -> Option<Lustre> {
        if let Cost::Listed { name, .. } = &self.cost { Lustre::of(name) } else { None }
    }

    pub(crate) fn provisioned_rate(&self) -> f64 {
        self.lustre()
            .zip(self.provisioned)
            .map_or(f64::INFINITY, |(lustre, bytes)| lustre.rate_of(bytes))
    }
}
