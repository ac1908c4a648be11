//! Tidying a pool: first a [`TidyPlan`], which changes nothing, then carrying that plan out.
//!
//! No lock is taken. A step whose precondition has lapsed by the time it is written is left out,
//! and the next tidy looks again. Bills and advice make the same plans for days to come.

mod actions;
mod advice;
mod ages;
mod apply;
mod bases;
mod books;
mod budget;
mod forecast;
mod judge;
mod outlook;
mod pins;
mod plan;
mod planner;
mod planning;
mod saves;
mod scores;
mod shelves;
mod shrink;
mod spend;
mod tend;
mod terms;
mod thaw;
mod trash;
mod weigh;

pub use actions::{Action, Figures, Heading, Verb};
pub use advice::{Advice, Finding, Remedy, Topic};
pub use apply::{Done, Replaced, apply};
pub use bases::HeldBase;
pub use books::Books;
pub use budget::{Overrun, overruns};
pub use forecast::Forecast;
pub use outlook::outlook;
pub use plan::{Stale, TidyPlan};
pub use planning::{plan, plan_below, plan_to_apply, preview};
pub use spend::MonthlySpend;
pub use tend::{Tending, take_back};
pub use terms::Terms;
pub use thaw::{Frozen, Quote};
pub use trash::kept_until;
