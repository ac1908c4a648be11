//! The bill of an imagined run. No I/O and no clock.
//!
//! [`Inputs`] become a scene. The scene is played: its saves go through the keep rules, and what it
//! holds becomes the usage records that a real run leaves, which are priced in the same way.

mod bandwidth;
mod budget;
mod capacity;
mod flags;
mod hardware;
mod input;
mod model;
mod options;
mod pace;
mod play;
mod ranges;
mod scene;
mod schedule;
mod serving;
mod settings;
mod stays;

pub use bandwidth::{Bandwidth, LinkLoad};
pub use budget::{BudgetLine, PlanBudget};
pub use capacity::{Capacity, Drives, HeldAtEnd, TierCapacity};
pub use flags::Flag;
pub use hardware::Hardware;
pub use input::{Input, InputKey, InputOrigin, Inputs, KEYS, UNNAMED, count_and_model};
pub use model::ModelSize;
pub use options::StorageOption;
pub use pace::{Checkpoints, Compute, Interval, Time, TrainingWork};
pub use ranges::Range;
pub use scene::Model;
use serde::Serialize;
pub use serving::{Serving, ServingOption};
use tender_policy::Invalid;

use crate::input::{InputReader, Picks};
use crate::play::Played;
use crate::scene::Scene;
use crate::schedule::Schedules;

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
const YEAR: f64 = 365.0 * DAY;
const GIB: f64 = (1u64 << 30) as f64;
const BYTES_MAX: f64 = 1e18;
/// A longer run is priced for this long.
const HORIZON: f64 = 10.0 * YEAR;

/// The plan of an imagined run. Every figure is an estimate, and uses the middle of any input that
/// is a range.
#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub figures: Figures,
    pub flags: Vec<Flag>,
    /// The storage options, cheapest first. Empty if nothing is trained.
    pub options: Vec<StorageOption>,
    pub inference: Option<Serving>,
    pub hardware: Hardware,
    pub range: Option<Range>,
    pub inputs: Vec<Input>,
}

/// The part of a plan that has a low and a high end.
#[derive(Debug, Serialize)]
pub struct Figures {
    pub with_tender: bool,
    pub model: Option<Model>,
    pub compute: Option<Compute>,
    pub time: Time,
    pub checkpoint: Option<Checkpoints>,
    pub capacity: Capacity,
    pub bandwidth: Bandwidth,
    pub budget: PlanBudget,
}

impl Figures {
    fn of(scene: &Scene, played: Played) -> Self {
        Self {
            with_tender: scene.is_pooled,
            model: scene.model.clone(),
            compute: played.pace.compute(scene),
            checkpoint: played.pace.checkpoints(scene, &played.stays),
            bandwidth: Bandwidth::of(scene, &played.pace),
            time: played.pace.time,
            capacity: played.capacity,
            budget: played.budget,
        }
    }
}

impl Plan {
    pub fn of(inputs: &Inputs) -> Result<Self, Invalid> {
        let (picks, schedules) = (Picks::new(), Schedules::default());
        let reader = InputReader::new(inputs, &picks);
        let mut scene = Scene::read(&reader)?;
        let played = play::play(&mut scene, &schedules)?;
        played.pace.record_defaults(&scene, &reader);
        let figures = Figures::of(&scene, played);
        Ok(Self {
            flags: flags::of(&scene, &figures),
            options: options::ranked(&scene, &reader, &schedules)?,
            inference: Serving::of(&scene, &reader)?,
            hardware: Hardware::of(&scene, &figures, inputs.has_table("inference")),
            range: Range::of(inputs, &figures, &schedules)?,
            inputs: reader.used(),
            figures,
        })
    }

    /// The pool's settings that carry out the plan.
    pub fn settings(inputs: &Inputs) -> Result<String, Invalid> {
        settings::to_apply(&Scene::read(&InputReader::new(inputs, &Picks::new()))?)
    }
}

fn whole(value: f64) -> u64 {
    value.round() as u64
}

/// Rounds down, but not for an error in a float's last digits.
fn floor(value: f64) -> f64 {
    (value * (1.0 + 1e-12)).floor()
}
