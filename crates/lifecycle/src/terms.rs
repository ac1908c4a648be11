//! Settings, checked against the stores and the price book.

use std::collections::BTreeMap;
use std::path::Path;

use tender_cost::{Tariff, TierFacts};
use tender_policy::{HOME, Invalid, Settings, Spanned, Tier};
use tender_pool::{Agreement, Pool, TierPlace};
use tender_storage::{AfterDelete, Class, Location};

#[derive(Debug, Clone)]
pub struct Terms {
    pub settings: Settings,
    pub tariff: Tariff,
    /// The tiers whose buckets keep what is deleted.
    pub after_delete: BTreeMap<String, AfterDelete>,
    places: BTreeMap<String, (Location, Option<Class>)>,
}

impl Terms {
    pub fn new(pool: &Pool, settings: Settings) -> Result<Self, Invalid> {
        let (mut places, mut sites) = (BTreeMap::new(), BTreeMap::new());
        for (name, tier) in settings.tiers.iter().filter(|(name, _)| name.as_ref() != HOME) {
            let Tier { url: Some(url), class, .. } = tier else { continue };
            let location = locate(url.as_ref()).map_err(|cause| settings.fault(url, cause))?;
            let named = |class: &Spanned<String>| {
                location.class(class.as_ref()).map_err(|cause| settings.fault(class, cause))
            };
            let class = class.as_ref().map(named).transpose()?;
            let priced = class.or(location.default_class());
            let (price_name, is_archive) =
                priced.map_or((None, false), |class| (class.price_name, class.is_archive));
            // The tier's region is not known without asking.
            sites.insert(
                name.as_ref().clone(),
                TierFacts {
                    price_name,
                    is_listed: false,
                    is_archive,
                    class: class.map_or("", |class| class.name),
                    seller: location.seller(),
                    is_beside_home: location.is_beside(pool.location()),
                },
            );
            places.insert(name.as_ref().clone(), (location, class));
        }
        let listed = pool.list_price();
        let home = TierFacts {
            price_name: listed.map(|listed| listed.name),
            is_listed: listed.is_some_and(|listed| listed.is_of_its_region),
            seller: pool.location().seller(),
            ..TierFacts::default()
        };
        for (name, _) in settings.tiers.iter().filter(|(_, tier)| tier.parity == Some(false)) {
            let place = places.get(name.as_ref()).map_or(pool.location(), |(place, _)| place);
            if place.folder().is_some() {
                return Err(settings
                    .fault(name, "a folder's packs always have parity; remove parity = false"));
            }
        }
        let after_delete = pool.state().after_delete.clone();
        Ok(Self { tariff: Tariff::of(&settings, home, &sites)?, after_delete, settings, places })
    }

    pub fn in_force(pool: &Pool) -> Result<Self, Invalid> {
        let terms =
            Settings::parse(&pool.state().settings).and_then(|settings| Self::new(pool, settings));
        terms.map_err(|cause| {
            Invalid(format!("the pool's settings may be from a newer Tender: {cause}"))
        })
    }

    /// Each tier with its place, home first.
    pub fn places<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = (&'a str, &'a Location)> {
        let others = self.places.iter().map(|(name, (location, _))| (name.as_str(), location));
        [(HOME, pool.location())].into_iter().chain(others)
    }

    /// The locations of the tiers other than home.
    pub fn locations(&self) -> impl Iterator<Item = &Location> {
        self.places.values().map(|(location, _)| location)
    }

    /// The settings and tiers to record in the journal. With `rehome`, tiers that belong to a pool
    /// elsewhere become this one's.
    pub fn agreement(&self, pool: &Pool, rehome: bool) -> Agreement {
        let state = pool.state();
        let place = |(name, (location, class)): (&String, &(Location, Option<Class>))| {
            let home = state.tiers.get(name).or(state.tiers.values().next()).filter(|_| !rehome);
            let drawn = || format!("{:016x}", pool.options().environment.random());
            let place = TierPlace {
                id: state.tiers.get(name).map_or_else(drawn, |old| old.id.clone()),
                url: location.to_string(),
                class: class.map(|class| class.name.into()),
                is_archive: class.is_some_and(|class| class.is_archive),
                home: home.map_or_else(|| pool.identity(), |old| old.home.clone()),
            };
            (name.clone(), place)
        };
        let with_parity = self.settings.tiers.iter().filter(|(_, tier)| tier.parity == Some(true));
        Agreement {
            text: self.settings.text.clone(),
            tiers: self.places.iter().map(place).collect(),
            records_reads: self.settings.records_reads(),
            parity: with_parity.map(|(name, _)| name.as_ref().clone()).collect(),
        }
    }

    pub(crate) fn thaw_days(&self, tier: &str) -> u32 {
        self.settings.tiers.get(tier).unwrap_or(&Tier::default()).thaw_days()
    }
}

/// Parses a tier's URL. A path must be absolute, so that it means the same to everyone.
fn locate(url: &str) -> Result<Location, String> {
    let path = url.trim().trim_start_matches("file://");
    if !path.contains("://") && !Path::new(path).is_absolute() {
        return Err("a tier is shared, so write its folder's whole path, from /".into());
    }
    Location::parse(url.trim(), Path::new("/")).map_err(|error| error.to_string())
}
