//! Teams, and what they and the whole pool may spend on storage in a month.

use std::collections::BTreeMap;

use rust_decimal::Decimal;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::typed::{list, parsed};
use crate::{Invalid, Pattern, did_you_mean};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [team.NAME] table")]
pub struct Team {
    #[serde(deserialize_with = "list")]
    pub names: Vec<Pattern>,
    #[serde(deserialize_with = "list")]
    pub owners: Vec<String>,
    pub budget: Budget,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [pool] table")]
pub struct WholePool {
    pub budget: Budget,
}

/// Dollars a month: one amount, or a table by month (`2027-01`) with `default` for the others.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Budget(BTreeMap<String, Decimal>);

const OTHER_MONTHS: &str = "default";

impl Budget {
    pub fn for_month(&self, month: &str) -> Option<Decimal> {
        self.0.get(month).or(self.0.get(OTHER_MONTHS)).copied()
    }

    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }
}

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let months = match toml::Value::deserialize(deserializer)? {
            toml::Value::Table(months) => months,
            amount => [(OTHER_MONTHS.into(), amount)].into_iter().collect(),
        };
        let read = |(month, amount): (String, toml::Value)| {
            if month != OTHER_MONTHS && format!("{month}-01").parse::<jiff::civil::Date>().is_err()
            {
                let cause =
                    format!("{month:?} is not a month; write one like \"2027-01\", or default");
                return Err(D::Error::custom(cause));
            }
            let usd = parsed(amount, dollars).map_err(|error| D::Error::custom(error.message()))?;
            Ok((month, usd))
        };
        months.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

/// Parses an amount of dollars: `5000`, `$5,000`, `5k`.
fn dollars(text: &str) -> Result<Decimal, Invalid> {
    let typed = text.trim().trim_start_matches('$').trim_start();
    let (digits, factor) = typed.strip_suffix(['k', 'K']).map_or((typed, 1), |rest| (rest, 1000));
    let mut groups = digits.split('.').next().unwrap_or_default().split(',').skip(1);
    let amount = Decimal::from_str_exact(&digits.replace(',', "")).ok();
    let is_sane = |usd: &Decimal| (Decimal::ZERO..Decimal::from(1_000_000_000)).contains(usd);
    let amount = amount.filter(|usd| is_sane(usd) && groups.all(|group| group.len() == 3));
    amount.map(|usd| usd * Decimal::from(factor)).ok_or_else(|| {
        Invalid(format!("{text:?} is not an amount of dollars; write one such as 5000"))
    })
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct Teams(BTreeMap<Spanned<String>, Team>);

impl Teams {
    /// The teams, in the order that they are written.
    pub fn all(&self) -> Vec<(&str, &Team)> {
        let mut all = Vec::from_iter(&self.0);
        all.sort_by_key(|(name, _)| name.span().start);
        all.into_iter().map(|(name, team)| (name.as_ref().as_str(), team)).collect()
    }

    /// The first team that has the name, or else the first that has the owner.
    pub fn of(&self, name: &str, owner: &str) -> Option<&str> {
        let first = |is_it: &dyn Fn(&Team) -> bool| {
            let found = self.0.iter().filter(|(_, team)| is_it(team));
            found.min_by_key(|(name, _)| name.span().start).map(|(name, _)| name.as_ref().as_str())
        };
        first(&|team| !name.is_empty() && Pattern::any_matches(&team.names, name.as_ref())).or_else(
            || first(&|team| team.owners.iter().any(|own| own.trim().eq_ignore_ascii_case(owner))),
        )
    }

    /// A team's name as the settings spell it.
    pub fn named(&self, typed: &str) -> Result<&str, Invalid> {
        let names = || self.0.keys().map(|name| name.as_ref().as_str());
        names().find(|name| *name == typed.trim()).ok_or_else(|| {
            let hint = did_you_mean(typed, names());
            Invalid(format!(
                "there is no team {typed:?}; add a [team.NAME] table to the settings{hint}"
            ))
        })
    }

    pub(crate) fn without_members(&self) -> Option<&Spanned<String>> {
        let is_empty = |team: &Team| team.names.is_empty() && team.owners.is_empty();
        self.0.iter().find(|(_, team)| is_empty(team)).map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use crate::Settings;

    #[test]
    fn a_name_decides_before_an_owner_and_an_earlier_team_before_a_later() {
        let text = "[team.z]\nnames = 'a/'\nowners = 'ada'\n[team.b]\nnames = ['a/x', 'b-*']";
        let teams = Settings::parse(text).unwrap().teams;
        let found = [("a/x", ""), ("b-1/out", "ada"), ("c", "Ada"), ("ab", "bob")];
        assert_eq!(
            found.map(|(name, owner)| teams.of(name, owner)),
            [Some("z"), Some("b"), Some("z"), None]
        );
    }

    #[test]
    fn a_budget_reads_the_same_however_it_is_typed() {
        let of = |text: &str, month| {
            Settings::parse(&format!("[pool]\nbudget = {text}"))
                .map(|own| own.pool.budget.for_month(month))
        };
        for text in ["5000", "5000.0", "'$5,000'", "'5k'", "{ default = 1, '2027-01' = 5000 }"] {
            assert_eq!(of(text, "2027-01"), Ok(Some(5000.into())), "{text}");
        }
        assert_eq!(of("{ '2027-01' = 5000 }", "2027-02"), Ok(None));
        for text in ["'5,00'", "-1", "'5 TB'", "{ January = 5 }"] {
            assert!(of(text, "2027-01").is_err(), "{text}");
        }
    }
}
