//! Each finding's evidence and remedy.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use tender_cost::{Cause, Loss, Waste};
use tender_lifecycle::{Finding, Remedy, Topic};
use tender_policy::show_duration;

use super::AdviceItem;
use crate::terminal::{for_shell, units};

const TIDY: &str = "tender tidy --apply";
const REFS_PER_COMMAND: usize = 200;

pub(super) fn of_finding(
    Finding { topic, versions, remedy, usd }: &Finding,
    unread_for: SignedDuration,
) -> AdviceItem {
    let names =
        Vec::from_iter(BTreeSet::from_iter(versions.iter().map(|version| version.name.as_str())));
    let names = match &names[..] {
        [first, second, _, _, ..] => format!("{first}, {second} and {} more", names.len() - 2),
        few => few.join(", "),
    };
    let bytes =
        units::bytes(versions.iter().map(|version| version.bytes).fold(0, u64::saturating_add));
    let (what, unread_for) = (
        format!("{} of {names} ({bytes} as files)", units::count(versions.len(), "version")),
        show_duration(unread_for),
    );
    let (kind, title, evidence, sentence) = match topic {
        Topic::Retention => (
            "old_checkpoints",
            "Checkpoints that never expire",
            format!("No rule says how long to keep {what}."),
            "Keep the last five, and milestones such as steps 1,000, 2,000 and 5,000.",
        ),
        Topic::OptimizerState => (
            "old_optimizer",
            "Old optimizer state",
            format!("There is optimizer state in {what}, and only a resume needs it."),
            "Keep only the weights of all but the last two.",
        ),
        Topic::AbandonedLineage => (
            "abandoned_lineage",
            "Checkpoints from before a rollback or a fresh start",
            format!("A rollback or a fresh start left behind {what}."),
            "Remove them, or tag any that you want.",
        ),
        Topic::ColdData => (
            "cold_data",
            "Cold data on a fast tier",
            format!(
                "Nothing moves {what}: their runs have finished, or no read was recorded for {unread_for}."
            ),
            "Move them to a cheaper tier, where they stay readable.",
        ),
        Topic::ArtifactSprawl => (
            "artifact_sprawl",
            "Evaluation output and logs that never expire",
            format!("No rule says how long to keep the artifacts in {what}."),
            "Keep them for 30 days, or for as long as you want to look at them.",
        ),
        Topic::UnreadDerived => (
            "unread_derived",
            "Derived copies that nobody reads",
            format!(
                "No read of {what} was recorded for {unread_for}, and their sources are still stored. Reads that are small, or through `serve` or Python's `open`, or without write access, go unrecorded."
            ),
            "Remove them, if you can make them again.",
        ),
    };
    let refs = Vec::from_iter(versions.iter().map(ToString::to_string));
    let (rule, removals) = match remedy {
        Remedy::Rule(rule) => (Some(rule.clone()), &[][..]),
        Remedy::Remove => (None, &refs[..]),
    };
    let removal = |refs: &[String]| {
        let start =
            if refs.iter().any(|one| one.starts_with('-')) { "tender rm --" } else { "tender rm" };
        refs.iter().fold(start.to_owned(), |command, one| command + " " + &for_shell(one))
    };
    let commands = removals.chunks(REFS_PER_COMMAND).map(removal).chain([TIDY.into()]).collect();
    AdviceItem {
        kind,
        title: title.into(),
        evidence,
        effort: "minutes",
        remedy: sentence.into(),
        rule,
        commands,
        refs,
        usd: Some(*usd),
        ..AdviceItem::default()
    }
}

pub(crate) fn of_loss(loss: &Loss, run: &str) -> AdviceItem {
    let item = AdviceItem { run: Some(run.into()), usd: loss.usd, ..AdviceItem::default() };
    match loss.waste {
        Waste::Stall { cause, seconds, share, speed_up, rates } => {
            let (on, part, effort, how) = match cause {
                Cause::Checkpoint => (
                    "saves",
                    "disk under --out",
                    "hours",
                    "put --out on local NVMe, and follow what `tender run` says of saves that it cannot defer",
                ),
                Cause::Restore => (
                    "restores",
                    "link from the pool",
                    "days",
                    "put the pool in the job's region, or keep --out between attempts",
                ),
                Cause::Staging => (
                    "staging",
                    "link from the pool",
                    "hours",
                    "give the job FUSE, so that --data is mounted, or run `tender warm REF` before it has GPUs",
                ),
                Cause::Drain => (
                    "its last uploads",
                    "link to the pool",
                    "days",
                    "put the pool in the job's region, or save less often near the end",
                ),
                Cause::Data | Cause::LostProgress => (
                    "reads",
                    "reading",
                    "hours",
                    "give the loader more workers and prefetch, run `tender warm REF` first, or read through `tender serve`",
                ),
            };
            let needed = match rates.map(|rates| rates.map(|rate| units::bytes(rate as u64))) {
                Some([had, needed]) => format!("{needed}/s, where it had {had}/s"),
                None => format!("{speed_up:.1} times the speed"),
            };
            AdviceItem {
                kind: "stall",
                title: format!("{run} waits on {on}"),
                evidence: format!(
                    "It waited {}, {} of its time. Its {part} needs {needed}.",
                    units::seconds(seconds),
                    units::percent(share)
                ),
                effort,
                remedy: format!("To get there, {how}."),
                ..item
            }
        }
        Waste::SmallCache { size, fetched } => {
            let gigabytes = (size as f64 * 1.1 / 1e9).ceil();
            AdviceItem {
                kind: "small_cache",
                title: format!("The cache is too small for {run}"),
                evidence: format!("It fetched {} to read inputs of {}.", units::bytes(fetched), units::bytes(size)),
                effort: "minutes",
                remedy: "Give the cache room for them on each node, with TENDER_CACHE on a larger disk if need be.".into(),
                commands: vec![format!("export TENDER_CACHE_SIZE={gigabytes}GB")],
                ..item
            }
        }
        Waste::Interval { stall, every, best, best_steps, between_failures, failures } => {
            let source = match failures {
                0 => "a published rate, since too few have been seen".into(),
                _ => format!("measured from {failures}"),
            };
            let steps = best_steps
                .map(|steps| format!(", or about {}", units::count(steps, "step")))
                .unwrap_or_default();
            let [stall, every_text, best_text, between] =
                [stall, every, best, between_failures].map(units::seconds);
            AdviceItem {
                kind: "checkpoint_interval",
                title: format!("{run} saves too {}", if every < best { "often" } else { "seldom" }),
                evidence: format!(
                    "It stops for {stall} every {every_text}, and can expect {between} between failures ({source})."
                ),
                effort: "minutes",
                remedy: format!(
                    "Save every {best_text}{steps}, which loses the least time to saves and failures together."
                ),
                ..item
            }
        }
    }
}
