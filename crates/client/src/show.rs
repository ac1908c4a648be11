//! All that is known of where a version came from, and of what was made from it.

use anyhow::Result;
use serde_json::{Value, json};
use tender_pool::{Attempt, Error, Held, JobInput, Kind, Name, Pool, Ref, State, VersionId};

use crate::version_json;

pub struct Shown<'a> {
    state: &'a State,
    pub held: &'a Held,
    pub attempt: Option<&'a Attempt>,
    pub command: Vec<String>,
    pub inputs: Vec<JobInput<'a>>,
    /// What else was read by the attempts that trained the checkpoint that this one resumed from.
    pub earlier_inputs: Vec<(JobInput<'a>, &'a Attempt)>,
    pub base_model: Option<&'a VersionId>,
    /// What the version was derived from, or what its attempt began from.
    pub parent: Option<VersionId>,
    pub children: Vec<&'a Held>,
    /// The runs that read the version or began from it.
    pub readers: Vec<&'a Name>,
}

impl<'a> Shown<'a> {
    /// Gathers what is known of a version. A numbered version is also found in the trash, or in
    /// what a rule left of it.
    pub fn of(pool: &Pool, state: &'a State, reference: &Ref) -> Result<Self> {
        let version = state.resolve(reference).or_else(|error| {
            let trashed = || state.resolve_trashed(reference).ok();
            trashed().or_else(|| state.left_of(reference).cloned()).ok_or(error)
        })?;
        let held = state.find(&version.name, version.number);
        let held = held.ok_or_else(|| Error::Missing(format!("{version} is gone")))?;
        let attempt = state.maker_of(&version);
        let inputs = attempt.map(|own| state.inputs_of(own, held.stored_in)).unwrap_or_default();
        let mut earlier_inputs = Vec::<(JobInput<'_>, _)>::new();
        for ancestor in attempt.into_iter().flat_map(|own| state.ancestors_of(own)) {
            for input in state.inputs_of(ancestor, held.stored_in) {
                let mut known = inputs.iter().chain(earlier_inputs.iter().map(|(known, _)| known));
                if known.all(|known| known.version != input.version) {
                    earlier_inputs.push((input, ancestor));
                }
            }
        }
        let is_model = |id: &&VersionId| {
            state
                .find(&id.name, id.number)
                .is_some_and(|own| matches!(own.version.kind, Kind::Model | Kind::Checkpoint))
        };
        let read = inputs.iter().chain(earlier_inputs.iter().map(|(input, _)| input));
        let has_weights = !matches!(version.kind, Kind::Dataset | Kind::Derived);
        let read_model = read.map(|input| input.version).find(is_model).filter(|_| has_weights);
        let (children, readers) = state.made_from(&[&version]).pop().unwrap_or_default();
        Ok(Self {
            state,
            held,
            attempt,
            command: attempt.map(|own| pool.command_of(own)).transpose()?.unwrap_or_default(),
            base_model: held.version.adapts.as_ref().or(read_model),
            parent: version.derived_from.first().cloned().or_else(|| attempt?.origin()),
            inputs,
            earlier_inputs,
            children,
            readers: readers.into_iter().collect(),
        })
    }

    /// The ref and the folder of each version that its attempt read from another pool.
    pub fn foreign_inputs(&self) -> impl Iterator<Item = (String, &str)> {
        let all = self.attempt.into_iter().flat_map(|own| &own.foreign_inputs);
        all.map(|other| (other.reference(), &*other.input.path))
    }

    pub fn json(&self) -> Value {
        let Self { state, held, attempt, .. } = *self;
        let input =
            |input: &JobInput<'_>| json!({"ref": input.version.to_string(), "path": input.path});
        let earlier = self.earlier_inputs.iter().map(|(own, attempt)| {
            json!({"ref": own.version.to_string(), "path": own.path, "run": attempt.run, "attempt": attempt.number})
        });
        let messages = held.notes.iter().filter_map(|note| {
            Some(json!({"text": note.message.as_ref()?, "by": note.by, "time": note.time}))
        });
        let mut all = version_json(state, &held.version);
        all["in_trash"] = held.trashed_in.is_some().into();
        all["messages"] = messages.collect();
        all["run"] = json!(attempt.map(|own| &own.run));
        all["attempt"] = json!(attempt.map(|own| own.number));
        all["command"] = json!(self.command);
        all["git_commit"] = json!(attempt.and_then(|own| own.git_commit.as_ref()));
        all["git_dirty"] = json!(attempt.and_then(|own| own.git_dirty));
        let foreign = self.foreign_inputs().map(|(own, path)| json!({"ref": own, "path": path}));
        all["inputs"] = self.inputs.iter().map(input).chain(foreign).collect();
        all["earlier_inputs"] = earlier.collect();
        all["base_model"] = json!(self.base_model.map(ToString::to_string));
        all["parent"] = json!(self.parent.as_ref().map(ToString::to_string));
        all["children"] = self.children.iter().map(|child| child.version.to_string()).collect();
        all["used_by_runs"] = json!(self.readers);
        all["hub_id"] = state.hub_id(&held.version.name).into();
        all
    }
}
