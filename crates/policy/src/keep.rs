//! Keep rules as they are typed: `last=5,log,best=3:eval_loss:min`.

use std::fmt;
use std::str::FromStr;

use jiff::SignedDuration;

use crate::quantity::{parse_age, show_duration};
use crate::{Invalid, did_you_mean};

const WORDS: [&str; 10] =
    ["last", "log", "every", "hourly", "daily", "weekly", "monthly", "best", "within", "all"];
const FORMS: &str = "last=N, log, every=STEPS, hourly, daily, weekly, monthly, best=N:METRIC:min, within=AGE or all";

/// Words in a metric's name that say which way is better.
const FALLING: [&str; 10] =
    ["loss", "error", "err", "perplexity", "ppl", "wer", "cer", "mse", "mae", "rmse"];
const RISING: [&str; 9] =
    ["accuracy", "acc", "f1", "auc", "bleu", "reward", "precision", "recall", "iou"];

/// A version is kept if any term keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Keep(pub(crate) Vec<Term>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Term {
    All,
    Last(usize),
    Log,
    Every(u64),
    /// One for each period, or for each of the newest few.
    Per(Period, Option<usize>),
    Best {
        count: usize,
        metric: String,
        is_rising: bool,
    },
    Within(SignedDuration),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Period {
    Hour,
    Day,
    Week,
    Month,
}

impl Keep {
    /// Rules add up. `None` if there are none.
    pub fn union<'a>(rules: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut terms = Vec::new();
        for term in rules.into_iter().flat_map(|rule| &rule.0) {
            if !terms.contains(term) {
                terms.push(term.clone());
            }
        }
        (!terms.is_empty()).then_some(Self(terms))
    }

    pub fn keeps_all(&self) -> bool {
        self.0.contains(&Term::All)
    }

    pub fn needs_ages(&self) -> bool {
        self.0.iter().any(|term| matches!(term, Term::Within(_)))
    }

    pub fn needs_times(&self) -> bool {
        self.0.iter().any(|term| matches!(term, Term::Within(_) | Term::Per(..)))
    }

    pub fn needs_steps(&self) -> bool {
        self.0.iter().any(|term| matches!(term, Term::Log | Term::Every(_)))
    }

    pub fn metrics(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|term| match term {
            Term::Best { metric, .. } => Some(metric.as_str()),
            _ => None,
        })
    }

    /// Of evenly spaced saves: the share that it keeps for good, and the seconds for which it keeps them all.
    pub fn spread(&self, steps_apart: f64, seconds_apart: f64) -> (f64, f64) {
        let spread = |term: &Term| match term {
            Term::All => (1.0, 0.0),
            Term::Every(steps) => (steps_apart / *steps as f64, 0.0),
            Term::Per(period, None) => {
                (seconds_apart / 3600.0 / [1.0, 24.0, 168.0, 730.0][*period as usize], 0.0)
            }
            Term::Within(age) => (0.0, age.as_secs_f64()),
            _ => (0.0, 0.0),
        };
        self.0.iter().map(spread).fold((0.0, 0.0), |a, b| (a.0.max(b.0).min(1.0), a.1.max(b.1)))
    }

    /// How many consecutive versions it holds on to before it lets one go. It is 1 if any may
    /// outlive its neighbours, unless that can be told from its step.
    pub(crate) fn window(&self) -> usize {
        let last = |term: &Term| match term {
            Term::Last(count) => Some(*count),
            Term::Log | Term::Every(_) | Term::Within(_) => Some(1),
            Term::All => Some(usize::MAX),
            Term::Per(..) | Term::Best { .. } => None,
        };
        self.0.iter().try_fold(1, |most, term| Some(last(term)?.max(most))).unwrap_or(1)
    }
}

impl FromStr for Keep {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut terms = Vec::<Term>::new();
        for typed in text.split([',', ';']).map(str::trim).filter(|typed| !typed.is_empty()) {
            let term: Term = typed.parse()?;
            match terms.iter().find(|other| **other != term && other.contradicts(&term)) {
                Some(other) => {
                    return Err(Invalid(format!(
                        "`{term}` contradicts `{other}`; keep one of them"
                    )));
                }
                None => terms.push(term),
            }
        }
        Self::union([&Self(terms)])
            .ok_or_else(|| Invalid(format!("the rule is empty; write {FORMS}")))
    }
}

impl Term {
    fn contradicts(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::All, _) | (_, Self::All) => true,
            (Self::Last(_), Self::Last(_)) | (Self::Within(_), Self::Within(_)) => true,
            (Self::Per(a, _), Self::Per(b, _)) => a == b,
            (Self::Best { metric: a, .. }, Self::Best { metric: b, .. }) => a == b,
            _ => false,
        }
    }
}

impl FromStr for Term {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let (word, value) =
            typed.split_once('=').map_or((typed, None), |(word, value)| (word, Some(value.trim())));
        let word = word.trim().to_lowercase();
        let write = |form: &str| Invalid(format!("`{typed}` is not a rule; write {form}"));
        let count = |form: &str| value.and_then(count).ok_or_else(|| write(form));
        let per = |period| {
            let form = format!("{word}, or {word}=N with N from 1");
            Ok(Self::Per(period, value.map(|_| count(&form)).transpose()?))
        };
        match word.as_str() {
            "all" | "log" if value.is_some() => Err(write(&format!("{word} alone"))),
            "all" => Ok(Self::All),
            "log" => Ok(Self::Log),
            "last" => count("last=N with N from 1, such as last=5").map(Self::Last),
            "every" => count("every=STEPS, such as every=10000, or hourly, daily or weekly")
                .map(|steps| Self::Every(steps as u64)),
            "hourly" => per(Period::Hour),
            "daily" => per(Period::Day),
            "weekly" => per(Period::Week),
            "monthly" => per(Period::Month),
            "within" => parse_age(value.ok_or_else(|| write("within=AGE, such as within=7d"))?)
                .map(Self::Within),
            "best" => best(value.unwrap_or_default()),
            "000" | "500" => Err(write("a large number with no comma in it")),
            _ if word.bytes().all(|byte| byte.is_ascii_digit()) => {
                Err(write(&format!("last={word}")))
            }
            _ => Err(write(&format!("{FORMS}{}", did_you_mean(&word, WORDS)))),
        }
    }
}

/// From 1: `5`, `10_000`, `10k`.
fn count(text: &str) -> Option<usize> {
    let text = text.trim().replace('_', "");
    let (digits, scale) =
        text.strip_suffix(['k', 'K']).map_or((&text[..], 1), |digits| (digits, 1000));
    digits.parse::<usize>().ok()?.checked_mul(scale).filter(|&count| count > 0)
}

fn best(value: &str) -> Result<Term, Invalid> {
    let malformed = || {
        Invalid(format!(
            "`best={value}` is not a rule; write best=N:METRIC:min or best=N:METRIC:max, such as best=3:eval_loss:min"
        ))
    };
    let (number, rest) = value.split_once(':').ok_or_else(malformed)?;
    let (metric, direction) = rest.rsplit_once(':').map_or((rest, None), |(a, b)| (a, Some(b)));
    let (count, metric) = (count(number).ok_or_else(malformed)?, metric.trim());
    let lower = metric.to_lowercase();
    let has = |words: &[&str]| {
        lower.split(|c: char| !c.is_alphanumeric()).any(|word| words.contains(&word))
    };
    let is_rising = match direction.map(|direction| direction.trim().to_lowercase()).as_deref() {
        _ if metric.is_empty() => return Err(malformed()),
        Some("min") => false,
        Some("max") => true,
        Some(_) => return Err(malformed()),
        None if has(&RISING) != has(&FALLING) && !has(&["neg", "negative"]) => has(&RISING),
        None => {
            return Err(Invalid(format!(
                "`best={value}` needs a direction; write best={count}:{metric}:min or best={count}:{metric}:max"
            )));
        }
    };
    Ok(Term::Best { count, metric: metric.into(), is_rising })
}

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Term::to_string)).join(","))
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Last(count) => write!(f, "last={count}"),
            Self::Log => f.write_str("log"),
            Self::Every(steps) => write!(f, "every={steps}"),
            Self::Per(period, count) => {
                f.write_str(["hourly", "daily", "weekly", "monthly"][*period as usize])?;
                count.map_or(Ok(()), |count| write!(f, "={count}"))
            }
            Self::Best { count, metric, is_rising } => {
                write!(f, "best={count}:{metric}:{}", if *is_rising { "max" } else { "min" })
            }
            Self::Within(age) => write!(f, "within={}", show_duration(*age)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        text.parse::<Keep>().map_or_else(|error| error.0, |keep| keep.to_string())
    }

    #[test]
    fn a_rule_reads_back_in_one_spelling() {
        for (typed, shown) in [
            (" Last = 5 , LOG,", "last=5,log"),
            ("every=10k;daily=7,weekly,hourly", "every=10000,daily=7,weekly,hourly"),
            ("best=3:eval_loss,best=1:val/Acc", "best=3:eval_loss:min,best=1:val/Acc:max"),
            ("best=2:a:b:MAX", "best=2:a:b:max"),
            ("within=7 days,last=1,last=1", "within=7d,last=1"),
            ("within=1.5h", "within=90min"),
        ] {
            assert_eq!((read(typed), read(shown)), (shown.into(), shown.into()));
        }
    }

    #[test]
    fn a_bad_rule_says_what_to_write() {
        for (typed, advice) in [
            ("lats=5", "did you mean `last`?"),
            ("last=0", "N from 1"),
            ("last=-1", "N from 1"),
            ("5", "write last=5"),
            ("every=10,000", "no comma"),
            ("every=1h", "hourly"),
            ("last=3,last=5", "`last=5` contradicts `last=3`"),
            ("all,log", "contradicts `all`"),
            ("best=1:loss:min,best=1:loss:max", "contradicts"),
            ("best=3:score", "best=3:score:min or best=3:score:max"),
            ("best=3:neg_loss", "needs a direction"),
            ("best=loss", "best=N:METRIC:min"),
            ("within=7", "not a duration"),
            ("within=3m", "write \"3 min\" or \"90d\""),
            (" , ", "empty"),
        ] {
            assert!(read(typed).contains(advice), "{typed}: {}", read(typed));
        }
    }
}
