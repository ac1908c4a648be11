//! How low and how high each figure goes, over the inputs that are ranges.

use serde::Serialize;
use serde_json::Value;
use tender_policy::Invalid;

use crate::input::{InputReader, Picks};
use crate::play::play;
use crate::scene::Scene;
use crate::schedule::Schedules;
use crate::{Figures, Flag, Inputs, flags};

/// With up to this many ranges, every combination of their ends is tried.
const CROSSED_MAX: usize = 3;
const RANGES_MAX: usize = 16;
/// With more than [`CROSSED_MAX`] ranges, only the ends that make each of these figures least and
/// greatest are tried.
const HEADLINES: [&str; 3] =
    ["/budget/storage_usd", "/budget/storage_and_compute_usd", "/capacity/peak_bytes"];

/// The low and high ends of a plan. Both have the shape of its figures, with each number at its own
/// least or greatest.
#[derive(Debug, Serialize)]
pub struct Range {
    pub low: Value,
    pub high: Value,
    /// What is impossible at some end, and not in the middle.
    pub flags: Vec<Flag>,
}

impl Range {
    pub(crate) fn of(
        inputs: &Inputs,
        middle: &Figures,
        schedules: &Schedules,
    ) -> Result<Option<Self>, Invalid> {
        let keys = inputs.ranges();
        if keys.len() > RANGES_MAX {
            return Err(Invalid(format!(
                "{} inputs are ranges, and {RANGES_MAX} can be",
                keys.len()
            )));
        }
        if keys.is_empty() {
            return Ok(None);
        }
        let middle = numbers(middle);
        debug_assert!(HEADLINES.iter().all(|headline| middle.pointer(headline).is_some()));
        let mut range = Self { low: middle.clone(), high: middle.clone(), flags: Vec::new() };
        let mut try_out = |picks: Picks<'_>| {
            let mut scene = Scene::read(&InputReader::new(inputs, &picks))?;
            let played = play(&mut scene, schedules)?;
            let figures = Figures::of(&scene, played);
            for flag in flags::of(&scene, &figures).into_iter().filter(|flag| flag.impossible) {
                range.flags.extend(
                    range.flags.iter().all(|known| known.kind != flag.kind).then_some(flag),
                );
            }
            let figures = numbers(&figures);
            widen(&mut range.low, &figures, |new, old| new < old);
            widen(&mut range.high, &figures, |new, old| new > old);
            Ok::<_, Invalid>(figures)
        };
        let mut corners =
            Vec::from_iter((0..1u32 << keys.len()).filter(|_| keys.len() <= CROSSED_MAX));
        if corners.is_empty() {
            let mut rising = [0; HEADLINES.len()];
            for (at, key) in keys.iter().enumerate() {
                let raised = try_out([(*key, true)].into())?;
                for (mask, headline) in rising.iter_mut().zip(HEADLINES) {
                    let [raised, middle] = [&raised, &middle]
                        .map(|figures| figures.pointer(headline).and_then(Value::as_f64));
                    *mask |= u32::from(raised >= middle) << at;
                }
            }
            corners.extend(std::collections::BTreeSet::from_iter(
                rising.into_iter().flat_map(|mask| [mask, !mask]),
            ));
        }
        for corner in corners {
            try_out(
                keys.iter().enumerate().map(|(at, key)| (*key, corner >> at & 1 == 1)).collect(),
            )?;
        }
        Ok(Some(range))
    }
}

/// The figures as JSON, without the lists whose length varies.
fn numbers(figures: &Figures) -> Value {
    let mut value = serde_json::to_value(figures).unwrap_or_default();
    let tiers =
        (0..figures.capacity.tiers.len()).map(|at| (format!("/capacity/tiers/{at}"), "timeline"));
    for (place, key) in
        tiers.chain([("/checkpoint".into(), "kept_steps"), ("/bandwidth".into(), "bottleneck")])
    {
        value
            .pointer_mut(&place)
            .and_then(Value::as_object_mut)
            .map(|object| object.shift_remove(key));
    }
    value
}

fn widen(bound: &mut Value, other: &Value, is_beyond: fn(f64, f64) -> bool) {
    // Two rows are of one thing if they have the same names.
    let is_like = |a: &Value, b: &Value| {
        ["kind", "name", "link", "traffic", "component"].iter().all(|key| a[key] == b[key])
    };
    match (bound, other) {
        (Value::Object(fields), _) => {
            fields.iter_mut().for_each(|(key, value)| widen(value, &other[key], is_beyond))
        }
        (Value::Array(rows), Value::Array(others)) => {
            rows.iter_mut()
                .zip(others)
                .filter(|(a, b)| is_like(a, b))
                .for_each(|(a, b)| widen(a, b, is_beyond));
        }
        (bound, other)
            if other.as_f64().zip(bound.as_f64()).is_some_and(|(new, old)| is_beyond(new, old)) =>
        {
            *bound = other.clone()
        }
        _ => {}
    }
}
