//! What a checkpoint's neighbours show about whether it is whole.

use std::collections::BTreeMap;

use tender_layouts::{Certainty, Condition, Form, is_tensors};

use super::{FileGroup, FileKind, What};
use crate::Tree;

/// Doubts checkpoints with too few files. Where no marker ends a save, only its neighbours show how
/// many it should have.
pub(super) fn doubt_the_short(tree: &Tree, lineage: &mut [FileGroup]) {
    let count = |item: &FileGroup| {
        let is_counted = item.checkpoint().is_some_and(|own| own.facts.resumable && !own.is_torn());
        is_counted.then(|| item.files.iter().filter(|&&id| is_tensors(&tree.name_text(id))).count())
    };
    let counts = Vec::from_iter(
        lineage.iter().enumerate().filter_map(|(at, item)| Some((at, count(item)?))),
    );
    for (place, &(at, own)) in counts.iter().enumerate().skip(1) {
        let (before, after) = (counts[place - 1].1, counts.get(place + 1));
        if let What::Checkpoint(checkpoint) = &mut lineage[at].what
            && checkpoint.facts.certainty != Certainty::Proven
            && own < before
            && after.is_none_or(|(_, after)| own < *after)
        {
            checkpoint.condition = Condition::Unknown(format!(
                "it has {own} files of tensors, and the one before has {before}"
            ));
        }
    }
}

/// A folder whose files cannot be read is torn if it has begun on its optimizer state, and has only
/// some of the files of the one before it: with one of them cut short, or without those by which its
/// framework is known.
pub(super) fn find_cut_off(tree: &Tree, items: &mut [FileGroup], kinds: &[Option<FileKind>]) {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for (at, item) in items.iter().enumerate() {
        if let Some(own) =
            item.checkpoint().filter(|own| own.form == Form::Folder && !own.is_torn())
        {
            series
                .entry((own.parent, own.candidate().series()))
                .or_default()
                .push((own.place(), at));
        }
    }
    let sizes = |item: &FileGroup| {
        BTreeMap::from_iter(
            item.files.iter().map(|&id| (tree.path_from(item.folder, id), tree.file(id).size)),
        )
    };
    let cause = |item: &FileGroup, earlier: &FileGroup| {
        let (own, before) = (item.checkpoint()?, earlier.checkpoint()?);
        let has_optimizer =
            item.files.iter().any(|&id| kinds[id as usize] == Some(FileKind::Optimizer));
        if !matches!(own.condition, Condition::Unknown(_))
            || !has_optimizer
            || item.files.len() >= earlier.files.len()
        {
            return None;
        }
        let (has, had) = (sizes(item), sizes(earlier));
        let is_cut_short = has.iter().any(|(path, size)| {
            had.get(path).is_some_and(|old| *old > 1 << 20 && *size < old - old / 10)
        });
        let lacking = Vec::from_iter(
            had.keys()
                .filter(|path| !has.contains_key(*path))
                .take(3)
                .map(|path| String::from_utf8_lossy(path)),
        );
        let is_torn = has.keys().all(|path| had.contains_key(path))
            && (is_cut_short || own.facts.layout != before.facts.layout);
        is_torn.then(|| {
            (
                format!("it lacks {}, which {} has", lacking.join(", "), before.name),
                before.lineage.clone(),
            )
        })
    };
    for mut places in series.into_values() {
        places.sort();
        let mut whole = places[0].1;
        for &(_, at) in &places[1..] {
            match (cause(&items[at], &items[whole]), &mut items[at].what) {
                (Some((reason, lineage)), What::Checkpoint(own)) => {
                    (own.condition, own.lineage) = (Condition::Torn(reason), lineage)
                }
                _ => whole = at,
            }
        }
    }
}
