//! The price book: the list prices that Tender carries, under a team's changes to them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tender_policy::{
    Invalid, PriceSheet, Settings, Spanned, did_you_mean, parse_bytes, parse_toml, parse_usd,
};

use crate::Price;

const LISTED: &str = include_str!("../data/prices.toml");

type Sheets = BTreeMap<Spanned<String>, PriceSheet>;

#[derive(Debug, Clone, Default)]
pub struct Book(pub BTreeMap<String, Price>);

impl Book {
    /// What a store with no price of its own is priced as.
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

    /// A name in the book, or dollars a month for a size: `$23/TB`, `0.02/GiB-month`.
    pub fn typed(&self, text: &str) -> Result<Price, String> {
        let text = text.trim();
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

    /// In the order that they are written, so that one can be like an earlier one.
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
