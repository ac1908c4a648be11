//! Converting between what layouts say of a checkpoint and what the pool records of it.

use jiff::Timestamp;
use tender_layouts::{Candidate, Facts, Form, Pointer};
use tender_pool::{Checkpoint, Numbering, Signpost};

pub fn record_of(candidate: &Candidate, facts: Facts, written: Option<Timestamp>) -> Checkpoint {
    Checkpoint {
        layout: facts.layout,
        resumable: facts.resumable,
        stripped: false,
        path: candidate.path.clone(),
        form: match candidate.form {
            Form::Folder => tender_pool::Form::Folder,
            Form::File => tender_pool::Form::File,
            Form::Files => tender_pool::Form::Files,
        },
        written,
        series: candidate.series(),
        lineage: 1,
        companions: facts.companions,
        signposts: facts.pointers.into_iter().map(signpost_of).collect(),
        metrics: facts.metrics,
        metric_steps: facts.metric_steps,
        save: None,
        numbering: None,
        was_found: false,
        local_program: None,
    }
}

pub(crate) fn signpost_of(Pointer { name, target, is_link }: Pointer) -> Signpost {
    Signpost { name, target, is_link }
}

pub fn candidate_of(record: &Checkpoint) -> Candidate {
    let form = match record.form {
        tender_pool::Form::Folder => Form::Folder,
        tender_pool::Form::File => Form::File,
        tender_pool::Form::Files => Form::Files,
    };
    Candidate { path: record.path.clone(), form }
}

pub fn numbering_record(
    tender_saves::Numbering { counting, separating, continues }: tender_saves::Numbering,
) -> Numbering {
    Numbering { counting, separating, continues }
}

pub(crate) fn numbering_of(
    Numbering { counting, separating, continues }: Numbering,
) -> tender_saves::Numbering {
    tender_saves::Numbering { counting, separating, continues }
}
