//! What an input may be, and how people type it.

use tender_policy::{Invalid, Keep, did_you_mean, parse_age, parse_bytes, parse_usd};

use crate::{BYTES_MAX, DAY, YEAR};

/// The bytes per value in each precision. The 4-bit formats carry scales.
pub(crate) const PRECISIONS: [(&str, f64); 6] =
    [("fp32", 4.0), ("bf16", 2.0), ("fp16", 2.0), ("fp8", 1.0), ("int8", 1.0), ("int4", 0.55)];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum InputKind {
    /// A whole number between these two bounds.
    Count(f64, f64),
    Number(f64, f64),
    Bytes,
    /// Bytes a second.
    Rate,
    /// Seconds, from this many up.
    Time(f64),
    Usd,
    /// A fraction, from this one up to 1.
    Share(f64),
    Precision,
    Precisions,
    Choice(&'static [&'static str]),
    Switch,
    Rule,
    Text,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Value {
    /// A low and a high end, which are the same unless the value is a range.
    Number(f64, f64),
    Text(String),
}

impl InputKind {
    pub(crate) fn parse(self, typed: &str) -> Result<Value, Invalid> {
        let typed = typed.replace(['\u{a0}', '\u{202f}'], " ");
        let (typed, lower) = (typed.trim(), typed.trim().to_lowercase());
        let precision = |word: &str| {
            let word = word.trim().replace("bfloat", "bf").replace("float", "fp");
            choose(&word, &PRECISIONS.map(|(name, _)| name))
        };
        Ok(Value::Text(match self {
            _ if typed.is_empty() => return Err(Invalid("it is empty".into())),
            Self::Text => typed.into(),
            Self::Rule => typed.parse::<Keep>()?.to_string(),
            Self::Choice(words) => choose(&lower, words)?,
            Self::Precision => precision(&lower)?,
            Self::Precisions => {
                lower.split(',').map(precision).collect::<Result<Vec<_>, _>>()?.join(",")
            }
            Self::Switch => match lower.as_str() {
                "yes" | "on" => "true".into(),
                "no" | "off" => "false".into(),
                word => choose(word, &["true", "false"])?,
            },
            _ => return self.range(typed),
        }))
    }

    fn range(self, typed: &str) -> Result<Value, Invalid> {
        let Some((low, high)) = ends(typed) else {
            return self.number(typed).map(|number| Value::Number(number, number));
        };
        // In `30 to 90 min`, both ends are minutes.
        let (high, unit) = (self.number(high)?, split(high.trim_start_matches('$')).1);
        let with_unit = self.number(&format!("{low} {unit}")).ok().filter(|low| *low <= high);
        match with_unit.filter(|_| split(low).1.is_empty()).map_or_else(|| self.number(low), Ok)? {
            low if low <= high => Ok(Value::Number(low, high)),
            _ => Err(Invalid(format!("{typed:?} runs from high to low; put the low end first"))),
        }
    }

    fn number(self, typed: &str) -> Result<f64, Invalid> {
        let fault = |cause: &str| Invalid(format!("{typed:?} {cause}"));
        if typed.trim_start_matches('$').starts_with(['-', '−']) {
            return Err(fault("is negative"));
        }
        let text = without_separators(typed);
        let (number, unit) = split(&text);
        let lower = unit.to_lowercase();
        let (value, least, most) = match self {
            Self::Count(least, most) | Self::Number(least, most) => {
                let value = number.zip(multiplier(&lower)).map(|(number, times)| number * times);
                let value =
                    value.ok_or_else(|| fault("is not a number such as 64, 70B or 1.5T"))?;
                let is_count = matches!(self, Self::Count(..));
                if is_count && least >= 1000.0 && value < least && unit.is_empty() {
                    return Err(fault(&format!("has no unit; write {text}M, {text}B or {text}T")));
                }
                if is_count && value.fract() > 0.0 && unit.is_empty() {
                    return Err(fault("is not a whole number"));
                }
                (if is_count { value.round() } else { value }, least, most)
            }
            Self::Bytes => (parse_bytes(&text)? as f64, 0.0, BYTES_MAX),
            Self::Rate => {
                let cause = "is not a rate; write bytes as \"200 MB/s\", or bits as \"200 Mbps\"";
                (number.zip(rate_unit(unit)).map(|(a, b)| a * b).ok_or(fault(cause))?, 1.0, 1e16)
            }
            Self::Time(least) => (parse_age(&text)?.as_secs_f64(), least, 100.0 * YEAR),
            Self::Usd => (parse_usd(&text)?.as_f64(), 0.0, f64::MAX),
            Self::Share(least) => match (number, unit) {
                (Some(percent), "%") => (percent / 100.0, least, 1.0),
                _ => return Err(fault("is not a share; write a percentage, such as \"40%\"")),
            },
            _ => return Err(fault("is not a number")),
        };
        match value {
            _ if value < least => Err(fault(&format!("is under {}", self.show(least)))),
            _ if value > most => Err(fault(&format!("is over the limit of {}", self.show(most)))),
            _ => Ok(value),
        }
    }

    /// Shows a value to four figures, in a form that can be typed back.
    pub(crate) fn show(self, value: f64) -> String {
        let scaled = |units: &[(f64, &str)]| {
            let fits = units.iter().rfind(|(size, _)| value >= *size);
            let (size, unit) = fits.unwrap_or(&units[0]);
            format!("{}{unit}", four_figures(value / size))
        };
        let sizes =
            [(1.0, " B"), (1e3, " kB"), (1e6, " MB"), (1e9, " GB"), (1e12, " TB"), (1e15, " PB")];
        match self {
            Self::Count(..) if value < 1e6 => value.round().to_string(),
            Self::Count(..) => scaled(&[(1e6, "M"), (1e9, "B"), (1e12, "T")]),
            Self::Bytes => scaled(&sizes),
            Self::Rate => scaled(&sizes) + "/s",
            Self::Time(_) => scaled(&[(1.0, " s"), (60.0, " min"), (3600.0, " h"), (DAY, " d")]),
            Self::Usd => format!("${}", (value * 1e7).round() / 1e7),
            Self::Share(_) => format!("{}%", four_figures(value * 100.0)),
            _ => four_figures(value).to_string(),
        }
    }
}

fn four_figures(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}

fn choose(word: &str, known: &[&str]) -> Result<String, Invalid> {
    let hint = did_you_mean(word, known.iter().copied());
    let fault = || Invalid(format!("{word:?} is not one of {}{hint}", known.join(", ")));
    known.contains(&word).then(|| word.into()).ok_or_else(fault)
}

fn ends(typed: &str) -> Option<(&str, &str)> {
    let is_exponent =
        |low: &str| low.strip_suffix(['e', 'E']).is_some_and(|n| split(n).1.is_empty());
    let by_mark = [" to ", "..", "–"].into_iter().find_map(|mark| typed.split_once(mark));
    let by_dash = || typed.split_once('-').filter(|(low, _)| !is_exponent(low));
    let (low, high) = by_mark.or_else(by_dash)?;
    Some((low.trim(), high.trim())).filter(|(low, _)| !matches!(*low, "" | "$"))
}

/// The longest number that the text starts with, and the rest.
fn split(text: &str) -> (Option<f64>, &str) {
    let digits = text.find(|c: char| !c.is_ascii_digit() && !".eE+-".contains(c));
    let found = (1..=digits.unwrap_or(text.len()).min(40))
        .rev()
        .find_map(|end| Some((text[..end].parse().ok()?, text[end..].trim())));
    found.map_or((None, text), |(number, unit)| (Some(number), unit))
}

/// Removes digit separators. A comma is dropped only before exactly three digits, since `1,5` may
/// be one and a half.
fn without_separators(text: &str) -> String {
    let digits_after = |at: usize| text[at + 1..].bytes().take_while(u8::is_ascii_digit).count();
    let is_separator = |&(at, c): &(usize, char)| {
        c == '_' || (c == ',' && digits_after(at) == 3 && !text.starts_with(['0', ',']))
    };
    text.char_indices().filter(|each| !is_separator(each)).map(|(_, c)| c).collect()
}

fn multiplier(unit: &str) -> Option<f64> {
    Some(match unit {
        "" | "x" | "×" => 1.0,
        "k" | "thousand" => 1e3,
        "m" | "million" => 1e6,
        "b" | "bn" | "billion" => 1e9,
        "t" | "trillion" => 1e12,
        _ => return None,
    })
}

/// The bytes a second in a unit of rate. `mb/s` could be bits or bytes, and is refused.
fn rate_unit(unit: &str) -> Option<f64> {
    let size =
        ["/sec", "/s", "/S", "ps", "PS"].iter().find_map(|end| unit.strip_suffix(end))?.trim();
    let of_bits = |prefix: &str| Some(parse_bytes(&format!("1{prefix}B")).ok()? as f64 / 8.0);
    match ["bits", "bit", "b"].iter().find_map(|end| size.strip_suffix(end)) {
        Some("m" | "g" | "t") if unit.contains("b/") => None,
        Some(prefix) => of_bits(prefix),
        None if unit.ends_with("PS") => None,
        None => parse_bytes(&format!("1{size}")).ok().map(|bytes| bytes as f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: InputKind = InputKind::Count(1e3, 1e18);

    #[test]
    fn a_quantity_reads_the_same_however_it_is_typed() {
        for (kind, expected, forms) in [
            (COUNT, 7e10, &["70B", "70b", " 70 billion", "7e10", "70,000,000,000", "0.07T"][..]),
            (
                InputKind::Rate,
                25e6,
                &["200Mbps", "200 mbps", "200 Mbit/s", "200 Mb/s", "25 MB/s", "25MBps"],
            ),
            (InputKind::Bytes, 1200.0 * 1024.0, &["1,200 KiB", "1200\u{a0}kib"]),
            (InputKind::Time(0.0), 21.0 * DAY, &["3 weeks", "504h", "21 Days", "0.7 months"]),
            (InputKind::Usd, 1250.5, &["$1,250.50", "1250.5"]),
        ] {
            for typed in forms {
                assert_eq!(kind.parse(typed), Ok(Value::Number(expected, expected)), "{typed}");
            }
            let shown = kind.number(&kind.show(expected)).unwrap();
            assert!((shown / expected - 1.0).abs() < 1e-3);
        }
    }

    #[test]
    fn a_range_may_name_its_unit_once() {
        for typed in ["30 to 90 min", "30-90min", "30 min..1.5h", "30–90 min"] {
            assert_eq!(
                InputKind::Time(0.0).parse(typed),
                Ok(Value::Number(1800.0, 5400.0)),
                "{typed}"
            );
        }
        assert_eq!(InputKind::Count(1.0, 1e9).parse("500 to 2k"), Ok(Value::Number(500.0, 2000.0)));
        assert_eq!(InputKind::Usd.parse("$35-$50"), Ok(Value::Number(35.0, 50.0)));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        for (kind, typed, cause) in [
            (COUNT, "70", "no unit"),
            (COUNT, "-70B", "negative"),
            (COUNT, "1,5T", "not a number"),
            (COUNT, "1e999", "over the limit"),
            (InputKind::Rate, "200", "not a rate"),
            (InputKind::Rate, "200 mb/s", "not a rate"),
            (InputKind::Rate, "200 MB", "not a rate"),
            (InputKind::Bytes, "800 Gb", "bits"),
            (InputKind::Time(0.0), "3m", "minutes or months"),
            (InputKind::Time(0.0), "90 to 30 min", "not a duration"),
            (InputKind::Share(0.0), "0.4", "percentage"),
            (InputKind::Usd, "50 to 35", "low end first"),
        ] {
            let fault = kind.parse(typed).unwrap_err().0;
            assert!(fault.contains(cause), "{typed}: {fault}");
        }
    }
}
