//! Which of the job's ranks a node will run, where its command and its launcher's variables say so.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::launch::Node;

/// The ranks that read one output folder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FolderRanks {
    pub(crate) world: u64,
    pub(crate) own: Vec<Range<u64>>,
}

impl FolderRanks {
    /// The ranks of the nodes in `nodes_here`. `None` unless every node knows its ranks, and
    /// together they have each rank once.
    pub(super) fn of(
        all: &[Option<Range<u64>>],
        nodes_here: impl Iterator<Item = u32>,
    ) -> Option<Self> {
        let mut ranges: Vec<_> = all.iter().cloned().collect::<Option<_>>()?;
        let own =
            nodes_here.map(|node| ranges.get(node as usize).cloned()).collect::<Option<_>>()?;
        ranges.sort_by_key(|range| range.start);
        let world =
            ranges.iter().try_fold(0, |next, range| (range.start == next).then_some(range.end))?;
        Some(Self { world, own })
    }

    pub(crate) fn has(&self, rank: u64) -> bool {
        self.own.iter().any(|range| range.contains(&rank))
    }
}

pub(super) fn ranks_of(
    node: Node,
    command: &[OsString],
    variable: impl Fn(&str) -> Option<String>,
) -> Option<Range<u64>> {
    let words = command.iter().map(|word| word.to_str()).collect::<Option<Vec<_>>>()?;
    let program = Path::new(words.first()?).file_name()?.to_str()?;
    let module = words.windows(2).take(3).position(|pair| pair[0] == "-m").map(|at| at + 2);
    match (program, module) {
        ("torchrun", _) => of_torchrun(&words[1..], variable),
        _ if !program.starts_with("python") => None,
        (_, Some(after))
            if ["torch.distributed.run", "torch.distributed.launch"]
                .contains(&words[after - 1]) =>
        {
            of_torchrun(&words[after..], variable)
        }
        // A script is one rank, unless it starts more, and then the checkpoint has more ranks than nodes.
        _ => {
            let rank = variable("RANK").map_or(Some(node.index), |rank| rank.parse().ok())?;
            Some(rank.into()..u64::from(rank) + 1)
        }
    }
}

/// The ranks that torchrun will start on this node. Any rendezvous but the static one gives out
/// node ranks as it likes.
fn of_torchrun(
    arguments: &[&str],
    variable: impl Fn(&str) -> Option<String>,
) -> Option<Range<u64>> {
    let own = Vec::from_iter(arguments.iter().take_while(|word| !word.ends_with(".py")));
    let words = Vec::from_iter(own.iter().flat_map(|word| word.splitn(2, '=')));
    let setting = |name: &str| {
        let flag = words.windows(2).find(|pair| pair[0].replace('-', "_") == format!("__{name}"));
        flag.map(|pair| pair[1].to_owned())
            .or_else(|| variable(&format!("PET_{}", name.to_uppercase())))
    };
    if setting("rdzv_backend").is_some_and(|backend| backend != "static") {
        return None;
    }
    let each: u32 = setting("nproc_per_node").map_or(Some(1), |count| count.parse().ok())?;
    let first = u64::from(setting("node_rank")?.parse::<u32>().ok()?) * u64::from(each);
    Some(first..first + u64::from(each))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_known_only_where_nothing_else_chooses_them() {
        for (command, variables, expected) in [
            ("python3.11 train.py", "", Some(2..3)),
            ("/venv/bin/python -m train", "RANK=5", Some(5..6)),
            ("torchrun --nproc-per-node 8 --node_rank=3 train.py --node-rank 1", "", Some(24..32)),
            (
                "python -u -m torch.distributed.run train.py",
                "PET_NODE_RANK=1 PET_NPROC_PER_NODE=4",
                Some(4..8),
            ),
            ("torchrun --nproc-per-node 8 --node-rank 3 --rdzv-backend c10d train.py", "", None),
            ("torchrun --nproc-per-node gpu --node-rank 3 train.py", "", None),
            ("torchrun --nproc-per-node 8 train.py", "RANK=2", None),
            ("bash train.sh", "RANK=2", None),
        ] {
            let variable = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            let words = Vec::from_iter(command.split(' ').map(OsString::from));
            assert_eq!(
                ranks_of(Node { index: 2, count: 4 }, &words, variable),
                expected,
                "{command}"
            );
        }
    }

    #[test]
    fn a_folder_knows_its_ranks_only_if_all_the_nodes_add_up() {
        let of = |all: &[Option<Range<u64>>]| FolderRanks::of(all, [0, 2].into_iter());
        let known = of(&[Some(4..6), Some(0..2), Some(2..4)]);
        assert_eq!(known, Some(FolderRanks { world: 6, own: vec![4..6, 2..4] }));
        assert_eq!(of(&[Some(0..2), None, Some(2..4)]), None);
        assert_eq!(of(&[Some(0..1), Some(0..1), Some(1..2)]), None);
    }
}
