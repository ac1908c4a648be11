//! Keep rules as they are typed: `last=5,log,best=3:eval_loss:min`.

use std::fmt;
use std::str::FromStr;

use jiff::SignedDuration;

use crate::quantity::{parse_age, show_duration};
use crate::{Goal, Invalid, did_you_mean};

const WORDS: [&str; 11] = [
    "last",
    "log",
    "every",
    "hourly",
    "daily",
    "weekly",
    "monthly",
    "best",
    "within",
    "until_finished",
    "all",
];
const FORMS: &str = "last=N, log, every=STEPS, hourly, daily, weekly, monthly, best=N:METRIC:min, within=AGE, until_finished or all";

/// A keep rule. A version is kept if any of its terms keeps it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Keep(pub(crate) Vec<Term>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Term {
    All,
    Last(usize),
    Log,
    Every(u64),
    /// One version for each period, or for each of the newest few periods.
    Per(Period, Option<usize>),
    Best(usize, Goal),
    /// The best of all the runs that a rule matches. The caller says which those are.
    BestAcross(usize, Goal),
    Within(SignedDuration),
    /// The rule's other terms hold only until the run has finished. See [`Keep::for_run`].
    UntilFinished,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Period {
    Hour,
    Day,
    Week,
    Month,
}

impl Keep {
    /// One rule that keeps whatever any of `rules` keeps. `None` if there are none.
    pub fn union<'a>(rules: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut terms = Vec::new();
        for term in rules.into_iter().flat_map(|rule| &rule.0) {
            if !terms.contains(term) {
                terms.push(term.clone());
            }
        }
        (!terms.is_empty()).then_some(Self(terms))
    }

    /// What one rule means for a run as it stands. `None` if it asks for nothing yet.
    pub fn for_run(&self, is_finished: bool) -> Option<Self> {
        if is_finished && self.0.contains(&Term::UntilFinished) {
            return Some(Self(vec![Term::UntilFinished]));
        }
        let others = self.0.iter().filter(|term| **term != Term::UntilFinished);
        Self::union([&Self(others.cloned().collect())])
    }

    /// Reads a rule for which versions to keep, and not for their optimizer state.
    pub fn of_versions(text: &str) -> Result<Self, Invalid> {
        let keep: Self = text.parse()?;
        if keep.0.contains(&Term::UntilFinished) {
            return Err(Invalid("`until_finished` is for optimizer state; put it in keep_optimizer or --keep-optimizer".into()));
        }
        Ok(keep)
    }

    /// The same terms, counted over many runs. They must all be `best`.
    pub(crate) fn across_runs(self) -> Result<Self, Invalid> {
        let across = |term| match term {
            Term::Best(count, goal) => Ok(Term::BestAcross(count, goal)),
            other => Err(Invalid(format!(
                "`{other}` cannot be counted across runs; put it in keep, and write keep_across = \"best=N:METRIC\""
            ))),
        };
        self.0.into_iter().map(across).collect::<Result<_, _>>().map(Self)
    }

    /// How many versions the rule keeps across runs, by each metric.
    pub fn across(&self) -> impl Iterator<Item = (usize, &Goal)> {
        self.0.iter().filter_map(|term| match term {
            Term::BestAcross(count, goal) => Some((*count, goal)),
            _ => None,
        })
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
            Term::Best(_, goal) | Term::BestAcross(_, goal) => Some(goal.metric.as_str()),
            _ => None,
        })
    }

    /// Of evenly spaced saves: the share that the rule keeps for good, and the seconds for which it
    /// keeps them all.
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

    /// How many consecutive versions the rule holds before it lets one go. It is 1 if any version
    /// may outlive its neighbours, unless that can be told from its step.
    pub(crate) fn window(&self) -> usize {
        let last = |term: &Term| match term {
            Term::Last(count) => Some(*count),
            Term::Log | Term::Every(_) | Term::Within(_) => Some(1),
            Term::All => Some(usize::MAX),
            Term::Per(..) | Term::Best(..) | Term::BestAcross(..) | Term::UntilFinished => None,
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
            (Self::Best(_, a), Self::Best(_, b)) => a.metric == b.metric,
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
            "all" | "log" | "until_finished" if value.is_some() => {
                Err(write(&format!("{word} alone")))
            }
            "all" => Ok(Self::All),
            "log" => Ok(Self::Log),
            "until_finished" => Ok(Self::UntilFinished),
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

/// Parses a count of at least 1: `5`, `10_000`, `10k`.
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
    let count = count(number).ok_or_else(malformed)?;
    match (rest.parse(), rest.trim()) {
        (Ok(goal), _) => Ok(Term::Best(count, goal)),
        (_, metric) if metric.is_empty() || metric.contains(':') => Err(malformed()),
        (_, metric) => Err(Invalid(format!(
            "`best={value}` needs a direction; write best={count}:{metric}:min or best={count}:{metric}:max"
        ))),
    }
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
            Self::Best(count, goal) => write!(f, "best={count}:{goal}"),
            Self::BestAcross(count, goal) => write!(f, "best={count}:{goal} across runs"),
            Self::UntilFinished => f.write_str("until_finished"),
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
