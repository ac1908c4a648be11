//! A scene from its start to its end.

use tender_policy::Invalid;

use crate::budget::PlanBudget;
use crate::capacity::{self, Capacity, HeldSpan};
use crate::pace::Pace;
use crate::scene::Scene;
use crate::schedule::Schedules;
use crate::stays::Stays;

pub(crate) struct Played {
    pub(crate) pace: Pace,
    pub(crate) stays: Stays,
    pub(crate) capacity: Capacity,
    pub(crate) budget: PlanBudget,
}

/// Plays a scene, and sizes the tiers that are paid for whole.
pub(crate) fn play(scene: &mut Scene, schedules: &Schedules) -> Result<Played, Invalid> {
    let once = |scene: &Scene| -> Result<(Pace, Stays, Vec<HeldSpan>, Capacity), Invalid> {
        let pace = Pace::of(scene);
        let stays = scene
            .saving
            .as_ref()
            .map(|saving| schedules.stays(&saving.retention, &pace, scene.is_pooled));
        let stays = stays.unwrap_or_default();
        let spans = capacity::spans(scene, &pace, &stays);
        let capacity = Capacity::of(scene, &pace, &spans)?;
        Ok((pace, stays, spans, capacity))
    };
    // A Lustre's size sets its speed, which sets the interval, which sets what it must hold.
    let mut outcome = once(scene)?;
    for (tier, held) in scene.tiers.iter_mut().zip(&outcome.3.tiers) {
        tier.provisioned = held.provisioned_bytes.map(|bytes| bytes as f64);
    }
    if scene.tiers.iter().any(|tier| tier.lustre().is_some()) {
        outcome = once(scene)?;
    }
    let (pace, stays, spans, capacity) = outcome;
    Ok(Played { budget: PlanBudget::of(scene, &pace, &spans, &capacity)?, pace, stays, capacity })
}
