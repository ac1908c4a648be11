//! What could be stored for less. Each remedy is tried on a copy of the state and the settings, and
//! saves what a forecast with it saves over one without.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::SignedDuration;
use tender_cost::Money;
use tender_policy::{Settings, is_artifact_folder, show_duration};
use tender_pool::{Held, Kind, Name, OUTPUT, Outcome, Result, Run, State, Version, VersionId};

use crate::ages::Ages;
use crate::forecast::forecast;
use crate::judge::{Judge, line_of};
use crate::{Books, Terms};

/// The most names that one suggested rule lists, largest first. The next advice has the rest.
const NAMES_MAX: usize = 100;
const KEPT: usize = 5;
const KEPT_WHOLE: usize = 2;
const ARTIFACTS_KEPT_FOR: &str = "30d";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Retention,
    OptimizerState,
    AbandonedLineage,
    ColdData,
    UnreadDerived,
    ArtifactSprawl,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remedy {
    /// TOML to add to the settings.
    Rule(String),
    /// Remove the finding's versions.
    Remove,
}

#[derive(Debug, Clone)]
pub struct Finding {
    pub topic: Topic,
    /// The versions that the finding is about. A rule may leave some of them as they are.
    pub versions: Vec<Arc<Version>>,
    pub remedy: Remedy,
    /// The saving over the next twelve months, less fees, if only this finding is followed.
    pub usd: Money,
}

#[derive(Debug, Clone)]
pub struct Advice {
    pub findings: Vec<Finding>,
    /// The whole pool's cost over the next twelve months under its rules. `advised_usd` is that
    /// cost with all the findings followed too.
    pub projected_usd: Money,
    pub advised_usd: Money,
    /// What the pool's existing rules would save over the next twelve months. It takes a tidy to
    /// get that saving.
    pub due_usd: Money,
}

impl Finding {
    pub fn overlaps(&self, other: &Self) -> bool {
        let own = BTreeSet::from_iter(
            self.versions.iter().map(|version| (&version.name, version.number)),
        );
        other.versions.iter().any(|version| own.contains(&(&version.name, version.number)))
    }
}

impl Books<'_> {
    /// Finds what could be stored for less. Data counts as unread once it has had no recorded read
    /// for `unread_for`. The findings are about the chosen versions only, and the totals are still
    /// the whole pool's.
    pub fn advise(
        &self,
        unread_for: SignedDuration,
        is_chosen: &dyn Fn(&Version) -> bool,
    ) -> Result<Advice> {
        let (state, ages) = (self.pool.state(), Ages::default());
        let adviser = Adviser {
            books: self,
            state: &state,
            judge: Judge::new(&state, &self.terms, &ages),
            unread_for,
            is_chosen,
        };
        let (mut findings, monthly) = (adviser.candidates(), self.accounts().usd_per_month());
        findings.retain(|finding| !finding.versions.is_empty());
        // The first forecast follows no finding.
        let trials = [&[][..]].into_iter().chain(findings.chunks(1));
        let mut outlooks =
            self.pool.compute_each(trials, |trial| self.supposing(trial))?.into_iter();
        let as_is = outlooks.next().flatten().unwrap_or_default();
        let projected_usd = as_is.year_of(monthly);
        for (finding, outlook) in findings.iter_mut().zip(outlooks) {
            finding.usd = outlook.map_or(Money::ZERO, |own| projected_usd - own.year_of(monthly));
        }
        findings.retain(|finding| finding.usd > Money::ZERO);
        findings.sort_by_key(|finding| Reverse(finding.usd));
        // Of the tiers that cold data could go to, keep only the best.
        let mut topics = Vec::new();
        findings.retain(|finding| {
            !topics.contains(&finding.topic) && {
                topics.push(finding.topic);
                true
            }
        });
        let best = projected_usd - findings.first().map_or(Money::ZERO, |best| best.usd);
        let advised_usd = if findings.len() > 1 {
            self.supposing(&findings)?.map_or(best, |all| all.year_of(monthly).min(best))
        } else {
            best
        };
        Ok(Advice { findings, projected_usd, advised_usd, due_usd: as_is.saving() })
    }

    /// The forecast with these findings followed. `None` if the settings are written so that no
    /// rule can be added at their end.
    fn supposing(&self, findings: &[Finding]) -> Result<Option<tender_cost::Outlook>> {
        let (Books { pool, terms, now, .. }, mut state) = (self, self.pool.state());
        let mut text = terms.settings.text.clone();
        for finding in findings {
            match &finding.remedy {
                Remedy::Rule(rule) => text += &format!("\n{rule}"),
                Remedy::Remove => {
                    for version in &finding.versions {
                        let history = Arc::make_mut(&mut state).names.get_mut(&version.name);
                        // An entry that is not written yet counts as written now.
                        history
                            .and_then(|history| history.versions.get_mut(&version.number))
                            .into_iter()
                            .for_each(|held| held.trashed_in = Some(u64::MAX));
                    }
                }
            }
        }
        let terms = Settings::parse(&text).and_then(|settings| Terms::new(pool, settings));
        terms.ok().map(|terms| Ok(forecast(pool, &state, &terms, None, *now)?.outlook)).transpose()
    }
}

struct Adviser<'a> {
    books: &'a Books<'a>,
    state: &'a Arc<State>,
    judge: Judge<'a>,
    unread_for: SignedDuration,
    is_chosen: &'a dyn Fn(&Version) -> bool,
}

impl Adviser<'_> {
    fn live(&self) -> impl Iterator<Item = &Held> {
        self.state
            .held()
            .filter(|held| held.trashed_in.is_none() && (self.is_chosen)(&held.version))
    }

    /// The names that have more than `least` versions which `is_one` takes, with those versions.
    fn names(
        &self,
        least: usize,
        is_one: impl Fn(&Version) -> bool,
    ) -> (String, Vec<Arc<Version>>) {
        let mut names = BTreeMap::<&Name, Vec<_>>::new();
        self.live().filter(|held| is_one(&held.version)).for_each(|held| {
            names.entry(&held.version.name).or_default().push(held.version.clone())
        });
        let mut names =
            Vec::from_iter(names.into_iter().filter(|(_, versions)| versions.len() > least));
        names.sort_by_cached_key(|(_, versions)| {
            Reverse(versions.iter().map(|version| u128::from(version.added_bytes)).sum::<u128>())
        });
        names.truncate(NAMES_MAX);
        let patterns = Vec::from_iter(
            names.iter().map(|(name, _)| quoted(&tender_policy::as_pattern(name.as_str()))),
        );
        (
            format!("[[rule]]\nname = [{}]\n", patterns.join(", ")),
            names.into_iter().flat_map(|(_, versions)| versions).collect(),
        )
    }

    fn candidates(&self) -> Vec<Finding> {
        let found = |topic, versions, remedy| Finding { topic, versions, remedy, usd: Money::ZERO };
        let retention = |version: &Version| self.judge.retention(&version.name, line_of(version));
        // A rule that someone has written, even `all`, is their decision.
        let (start, kept) = self.names(KEPT, |version| {
            version.kind == Kind::Checkpoint && retention(version).keep.is_none()
        });
        let milestones =
            if kept.iter().any(|version| version.step.is_some()) { ",log" } else { "" };
        let keep = format!("{start}kind = \"checkpoint\"\nkeep = \"last={KEPT}{milestones}\"\n");
        let (start, whole) = self.names(KEPT_WHOLE, |version| {
            version.is_resumable() && retention(version).keep_optimizer.is_none()
        });
        let strip =
            format!("{start}kind = \"checkpoint\"\nkeep_optimizer = \"last={KEPT_WHOLE}\"\n");
        let removable = |is_one: &dyn Fn(&Version) -> bool| {
            let is_free = |version: &Version| {
                self.state.tags_of(version).is_empty() && !self.judge.pins.is_wanted(&version.id())
            };
            Vec::from_iter(
                self.live()
                    .map(|held| &held.version)
                    .filter(|version| is_one(version) && is_free(version))
                    .cloned(),
            )
        };
        let mut all = vec![
            found(Topic::Retention, kept, Remedy::Rule(keep)),
            found(Topic::OptimizerState, whole, Remedy::Rule(strip)),
            found(
                Topic::AbandonedLineage,
                removable(&|version| {
                    retention(version).keep.is_none() && self.is_abandoned(version) == Some(true)
                }),
                Remedy::Remove,
            ),
            found(
                Topic::UnreadDerived,
                removable(&|version| self.can_be_made_again(version) && self.is_unread(version)),
                Remedy::Remove,
            ),
        ];
        let (rules, artifacts) = self.artifact_rules();
        all.push(found(Topic::ArtifactSprawl, artifacts, Remedy::Rule(rules)));
        all.extend(self.colder_tiers().into_iter().map(|(tier, table)| {
            let (rules, versions) = self.moves_to(&tier);
            found(Topic::ColdData, versions, Remedy::Rule(table + &rules))
        }));
        all
    }

    /// Rules for the artifacts that are stored repeatedly, and for the folders of evaluations and
    /// logs in runs' outputs.
    fn artifact_rules(&self) -> (String, Vec<Arc<Version>>) {
        let is_unruled = |version: &Version| {
            let mut rules = self.judge.rules(&version.name, version.kind.as_str());
            version.kind == Kind::Artifact
                && rules.all(|rule| rule.keep.is_none() && rule.expire.is_empty())
        };
        let is_output = |version: &Version| {
            version
                .capture
                .as_ref()
                .is_some_and(|own| own.run.join(OUTPUT).is_ok_and(|name| name == version.name))
        };
        let (start, mut all) =
            self.names(1, |version| is_unruled(version) && version.capture.is_none());
        let mut rules = Vec::new();
        if !all.is_empty() {
            rules.push(format!(
                "{start}kind = \"artifact\"\nkeep = \"within={ARTIFACTS_KEPT_FOR}\"\n"
            ));
        }
        let (_, outputs) = self.names(0, |version| is_unruled(version) && is_output(version));
        for versions in outputs.chunk_by(|a, b| a.name == b.name) {
            let Some(newest) = versions.last() else { continue };
            let folders = self.artifact_folders(newest);
            if !folders.is_empty() {
                let pattern = |text: &str| quoted(&tender_policy::as_pattern(text));
                let paths = Vec::from_iter(folders.iter().map(|folder| pattern(folder))).join(", ");
                rules.push(format!(
                    "[[rule]]\nname = {}\nexpire = {{ paths = [{paths}], after = \"{ARTIFACTS_KEPT_FOR}\" }}\n",
                    pattern(newest.name.as_str())
                ));
                all.push(newest.clone());
            }
        }
        (rules.join("\n"), all)
    }

    /// The highest folders that are named like artifacts, and hold no weights. An output that
    /// cannot be read has none.
    fn artifact_folders(&self, output: &Version) -> BTreeSet<String> {
        const WEIGHTS: [&str; 5] = [".safetensors", ".gguf", ".ckpt", ".pth", "model.bin"];
        let (mut folders, mut spared) = (BTreeSet::new(), BTreeSet::new());
        for entry in self.books.pool.entries(output).map_while(Result::ok) {
            let Ok(path) = str::from_utf8(&entry.path) else { continue };
            let mut above = path.match_indices('/').map(|(end, _)| &path[..end]);
            let is_named =
                |folder: &&str| is_artifact_folder(folder.rsplit('/').next().unwrap_or(folder));
            if let Some(folder) =
                above.find(is_named).filter(|folder| !folder.contains(char::is_control))
            {
                let is_weights = WEIGHTS.iter().any(|end| path.ends_with(end))
                    || path.ends_with(".pt") && path.contains("model");
                if is_weights { &mut spared } else { &mut folders }.insert(folder.to_owned());
            }
        }
        &folders - &spared
    }

    fn is_unread(&self, version: &Version) -> bool {
        let since = |used| SignedDuration::from_millis(self.books.now.as_millisecond() - used);
        self.books.ledger.last_use(version).is_some_and(|used| since(used) >= self.unread_for)
    }

    /// Whether derived data can be rebuilt: everything that it was made from is named, and still
    /// held.
    fn can_be_made_again(&self, version: &Version) -> bool {
        let is_live = |id: &VersionId| {
            self.state
                .find(&id.name, id.number)
                .is_some_and(|held| held.trashed_in.is_none() && held.version.kind != Kind::Derived)
        };
        version.kind == Kind::Derived
            && !version.derived_from.is_empty()
            && version.derived_from.iter().all(is_live)
    }

    /// Whether a version's run has branched off from before it, and can resume on that branch.
    fn is_abandoned(&self, version: &Version) -> Option<bool> {
        let (run, record) = (&version.capture.as_ref()?.run, version.checkpoint.as_ref()?);
        let lineage = Some(self.judge.pins.last_attempt(run)?.lineage)
            .filter(|lineage| *lineage != record.lineage)?;
        let Run { attempts, reports, .. } = self.state.runs.get(run)?;
        let origin = attempts.get(&lineage)?.origin().filter(|origin| origin.name == *run);
        // What was trained to its end, and then not rolled back into, is a finished model.
        let last = attempts.values().rfind(|attempt| attempt.lineage == record.lineage);
        let outcome = last.and_then(|last| reports.get(&last.number)?.outcome);
        if origin.is_none() && outcome == Some(Outcome::Succeeded) {
            return None;
        }
        let nonfinite = |version: &Version| version.nonfinite.map_or(0, |count| count.total());
        let is_ancestor = origin
            .is_some_and(|origin| version.name != origin.name || version.place() <= origin.number);
        let is_successor =
            |held: &Held| {
                held.trashed_in.is_none()
                    && nonfinite(&held.version) <= nonfinite(version)
                    && held.version.checkpoint.as_ref().is_some_and(|own| {
                        own.lineage == lineage && own.resumable >= record.resumable
                    })
            };
        Some(
            !is_ancestor
                && self.state.names.get(&version.name)?.versions.values().rev().any(is_successor),
        )
    }

    /// The tiers cheaper than home, each with the TOML table that would add it if the settings lack
    /// it. Archives are left out, since they would stop reads.
    fn colder_tiers(&self) -> Vec<(String, String)> {
        let (Books { pool, terms, .. }, home) = (self.books, self.books.terms.tariff.home());
        let colder = terms.tariff.tiers().iter().filter(|priced| {
            !priced.is_archive && priced.price.per_tb_month() < home.price.per_tb_month()
        });
        let mut tiers = Vec::from_iter(colder.map(|priced| (priced.tier.clone(), String::new())));
        if let Some(class) = pool
            .location()
            .class("cool")
            .ok()
            .filter(|_| tiers.is_empty() && pool.list_price().is_some())
        {
            let table = format!(
                "[tier.cool]\nurl = {}\nclass = {}\n\n",
                quoted(&pool.location().to_string()),
                quoted(class.name)
            );
            tiers.push(("cool".into(), table));
        }
        tiers
    }

    /// Rules for the checkpoints of finished runs, and for other names none of whose versions is read.
    fn moves_to(&self, tier: &str) -> (String, Vec<Arc<Version>>) {
        let has_no_move = |version: &Version| {
            self.judge.rules(&version.name, version.kind.as_str()).all(|rule| rule.moves.is_empty())
        };
        let is_finished = |version: &Version| {
            version
                .capture
                .as_ref()
                .is_some_and(|capture| self.judge.pins.is_finished(&capture.run))
        };
        let read = BTreeSet::from_iter(
            self.live()
                .filter(|held| !self.is_unread(&held.version))
                .map(|held| &held.version.name),
        );
        let finished = self.names(0, |version| {
            has_no_move(version) && is_finished(version) && version.kind == Kind::Checkpoint
        });
        let unread = self.names(0, |version| {
            has_no_move(version) && !is_finished(version) && !read.contains(&version.name)
        });
        let conditions = [
            "kind = \"checkpoint\"\nmove = { to = TIER, finished = true }\n".into(),
            format!(
                "move = {{ to = TIER, unread_for = \"{}\" }}\n",
                show_duration(self.unread_for)
            ),
        ];
        let (mut rules, mut all) = (Vec::new(), Vec::new());
        for ((start, versions), rest) in [finished, unread]
            .into_iter()
            .zip::<[String; 2]>(conditions)
            .filter(|((_, versions), _)| !versions.is_empty())
        {
            rules.push(start + &rest.replace("TIER", &quoted(tier)));
            all.extend(versions);
        }
        (rules.join("\n"), all)
    }
}

/// Quotes text as a TOML string. Names and URLs hold no control characters.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
