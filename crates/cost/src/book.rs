//! The price book: the list prices that Tender carries, under a team's changes to them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tender_policy::{Invalid, PriceSheet, Settings, Spanned, did_you_mean, parse_toml};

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
