//! The price book: the list prices that Tender carries, under a team's changes to them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tender_policy::{
    Invalid, PriceSheet, Settings, Spanned, did_you_mean, parse_bytes, parse_share, parse_toml,
    parse_usd,
};

use crate::Price;

const LISTED: &str = include_str!("../data/prices.toml");

/// Rows of a seller, a class as S3's protocol names it, and the name of its price.
const CLASSES: [(&str, &str, &str); 5] = [
    ("cloudflare", "STANDARD", "r2-standard"),
    ("cloudflare", "STANDARD_IA", "r2-infrequent"),
    ("wasabi", "STANDARD", "wasabi"),
    ("backblaze", "STANDARD", "b2"),
    ("coreweave", "STANDARD", "coreweave-hot"),
];

type Sheets = BTreeMap<Spanned<String>, PriceSheet>;

#[derive(Debug, Clone, Default)]
pub struct Book(pub BTreeMap<String, Price>);

impl Book {
    /// The name of the price for a store that has none of its own.
    pub const DEFAULT: &str = "s3-standard";

    pub fn of(settings: &Settings) -> Result<Self, Invalid> {
        static BOOK: LazyLock<Result<Book, Invalid>> = LazyLock::new(|| {
            let mut book = Book::default();
            book.add(&parse_toml(LISTED)?, LISTED).map(|()| book)
        });
        let mut book = BOOK.clone()?;
        book.add(&settings.prices, &settings.text).map(|()| book)
    }

    pub fn get(&self, name: &str) -> Result<&Price, String> {
        self.0.get(name).ok_or_else(|| {
            let hint = did_you_mean(name, self.0.keys().map(String::as_str));
            format!("there is no price {name:?}; `tender settings prices` lists them{hint}")
        })
    }

    /// What someone who sells storage through another's protocol charges for a class of it.
    pub fn of_class(&self, seller: &str, class: &str) -> Option<&Price> {
        let class = if class.is_empty() { "STANDARD" } else { class };
        let is_it = |(own, name, _): &&(&str, &str, &str)| {
            *own == seller && name.eq_ignore_ascii_case(class)
        };
        self.0.get(CLASSES.iter().find(is_it)?.2)
    }

    /// Parses a price, and perhaps its terms: `5.99/TiB, minimum 1TiB, free 10GB, discount 20%`.
    pub fn typed(&self, text: &str) -> Result<Price, String> {
        let is_term =
            |(at, _): &(usize, &str)| text[at + 1..].trim_start().starts_with(char::is_alphabetic);
        let (base, terms) =
            text.split_at(text.match_indices(',').find(is_term).map_or(text.len(), |(at, _)| at));
        let mut sheet = PriceSheet::default();
        for term in terms.split(',').skip(1).map(str::trim) {
            let (word, value) = term.split_once(' ').unwrap_or((term, ""));
            match &*word.to_lowercase() {
                "minimum" | "min" => value.parse().map(|least| sheet.minimum_per_month = Some(least)),
                "free" => parse_bytes(value).map(|bytes| sheet.free = Some(bytes)),
                "discount" => parse_share(value).map(|share| sheet.discount = Some(share)),
                _ => Err(Invalid(format!("{term:?} is not a term of a price; write minimum 1TiB, free 10GB or discount 20%"))),
            }
            .map_err(|cause| cause.0)?;
        }
        self.named_or_flat(base.trim()).map(|price| price.changed_by(&sheet))
    }

    /// Parses a name in the book, or dollars a month for a size: `$23/TB`, `0.02/GiB-month`.
    fn named_or_flat(&self, text: &str) -> Result<Price, String> {
        if !text.starts_with(|first: char| first.is_ascii_digit() || "$.-".contains(first)) {
            return self.get(&text.to_lowercase()).cloned();
        }
        let flat = || {
            let (usd, size) = text.split_once('/')?;
            let size = size.trim().to_lowercase();
            let size =
                ["month", "mo"].iter().find_map(|end| size.strip_suffix(end)).unwrap_or(&size);
            let unit = parse_bytes(&format!("1{}", size.trim_end_matches(['-', '/', ' ']))).ok()?;
            Some(Price::flat(text, parse_usd(usd).ok()?, unit))
        };
        flat().ok_or_else(|| {
            format!("{text:?} is not a price; write dollars a month for a size, such as 23/TB or 0.02/GiB, or a name such as s3-standard")
        })
    }

    /// Adds price sheets in the order that they are written, so that a sheet can be `like` an
    /// earlier one.
    fn add(&mut self, sheets: &Sheets, text: &str) -> Result<(), Invalid> {
        let mut sheets = Vec::from_iter(sheets);
        sheets.sort_by_key(|(name, _)| name.span().start);
        for (spanned, sheet) in sheets {
            let name = spanned.as_ref();
            let base = match (&sheet.like, self.get(name)) {
                (Some(like), _) => {
                    let base = self
                        .get(like.as_ref())
                        .map_err(|cause| Invalid::at(text, like.span(), cause))?;
                    base.titled(name.clone())
                }
                (None, Ok(listed)) => listed.titled(format!("{}, as changed", listed.title)),
                (None, Err(_)) => match sheet.storage.zip(sheet.unit) {
                    Some((storage, unit)) => Price::flat(name, storage, unit),
                    None => {
                        let hint = did_you_mean(name, self.0.keys().map(String::as_str));
                        let cause =
                            format!("a new price needs like, or both storage and unit{hint}");
                        return Err(Invalid::at(text, spanned.span(), cause));
                    }
                },
            };
            if sheet.unit.is_some_and(|unit| unit != base.unit) {
                let cause = "its unit differs from that of the prices it starts from; give it a new name and no like";
                return Err(Invalid::at(text, spanned.span(), cause));
            }
            self.0.insert(name.clone(), base.changed_by(sheet));
        }
        Ok(())
    }
}
