//! Which accelerators a job holds, and how many.

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use crate::launch::{Accelerators, Node, variable};

/// How long to wait for `nvidia-smi`. A driver that is stuck must not keep the job from starting.
const PATIENCE: Duration = Duration::from_secs(10);

impl Accelerators {
    /// Looks on this machine for what the user has not said. The other nodes are taken to be like
    /// this one.
    pub fn completed(self, node: Node) -> Self {
        let is_told = self.count == Some(0)
            || self.count.is_some() && (self.model.is_some() || self.price.is_some());
        if is_told || node.index > 0 {
            return self;
        }
        let (model, count) =
            tpus(&variable).or_else(|| gpus(&ask_driver()?, node, &variable)).unzip();
        let is_implied = self.model.is_some() || self.price.is_some();
        Self {
            count: self.count.or(count).or(is_implied.then_some(1)),
            model: self.model.or(model),
            ..self
        }
    }
}

type Variable<'a> = &'a dyn Fn(&str) -> Option<String>;

fn ask_driver() -> Option<String> {
    // An empty list hides every GPU, and `variable` would take it for no list.
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty()) {
        return None;
    }
    let mut command = Command::new("nvidia-smi");
    command.args(["--query-gpu=name,uuid", "--format=csv,noheader"]);
    let child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let (send, answer) = mpsc::channel();
    std::thread::Builder::new().spawn(move || send.send(child.wait_with_output())).ok()?;
    let output =
        answer.recv_timeout(PATIENCE).ok()?.ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into())
}

/// The model and the count of the job's GPUs. `listing` has a name and a UUID on each line.
fn gpus(listing: &str, node: Node, variable: Variable<'_>) -> Option<(String, u32)> {
    let lines = listing.lines().filter(|line| !line.trim().is_empty());
    let all = Vec::from_iter(lines.map(|line| line.rsplit_once(',').unwrap_or((line, ""))));
    let find = |id: &str| match id.trim().parse::<usize>() {
        Ok(index) => all.get(index).copied(),
        Err(_) => all.iter().copied().find(|(_, uuid)| uuid.trim().starts_with(id.trim())),
    };
    // CUDA ignores everything from the first id that it does not know.
    let visible = variable("CUDA_VISIBLE_DEVICES")
        .map_or(all.clone(), |list| list.split_terminator(',').map_while(find).collect());
    let number = |name| variable(name)?.trim().parse::<u32>().ok();
    let seen = u32::try_from(visible.len()).ok()?;
    // With a Tender for each rank, those on one machine see the same devices.
    let per_rank = number("LOCAL_WORLD_SIZE").filter(|_| number("WORLD_SIZE") == Some(node.count));
    let per_task = || {
        node.count
            .checked_div(number("SLURM_NNODES")?)
            .filter(|_| number("SLURM_GPUS_ON_NODE") == Some(seen))
    };
    let sharers = per_rank.or_else(per_task).filter(|sharers| (1..=seen).contains(sharers));
    Some((visible.first()?.0.trim().into(), seen.saturating_mul(node.count) / sharers.unwrap_or(1)))
}

/// The model and the count of the job's TPU chips. `TPU_ACCELERATOR_TYPE` describes the whole
/// slice. Some generations count its cores, of which a chip has two.
fn tpus(variable: Variable<'_>) -> Option<(String, u32)> {
    let slice = variable("TPU_ACCELERATOR_TYPE")?;
    let (generation, size) = slice.rsplit_once('-')?;
    let (generation, cores) = match generation {
        "v5litepod" => ("v5e", 1),
        "v5e" | "v6e" => (generation, 1),
        "tpu7x" => ("v7x", 2),
        _ => (generation, 2),
    };
    Some((format!("TPU {generation}"), size.parse::<u32>().ok()?.div_ceil(cores)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_accelerator_that_the_job_can_see_counts_once() {
        let listing = String::from_iter((0..8).map(|at| format!("NVIDIA H200, GPU-{at}abc\n")));
        for (variables, nodes, expected) in [
            ("", 1, Some(8)),
            ("", 4, Some(32)),
            ("CUDA_VISIBLE_DEVICES=3,GPU-5a,9,1", 1, Some(2)),
            ("CUDA_VISIBLE_DEVICES=-1", 1, None),
            ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=16", 16, Some(16)),
            ("LOCAL_WORLD_SIZE=8 WORLD_SIZE=16", 2, Some(16)),
            ("SLURM_NNODES=2 SLURM_GPUS_ON_NODE=8", 16, Some(16)),
            ("SLURM_NNODES=2 SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=0", 16, Some(16)),
            ("TPU_ACCELERATOR_TYPE=v5litepod-16", 4, Some(16)),
            ("TPU_ACCELERATOR_TYPE=v4-32", 4, Some(16)),
        ] {
            let variable = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            let found = tpus(&variable)
                .or_else(|| gpus(&listing, Node { index: 0, count: nodes }, &variable));
            assert_eq!(found.map(|(_, count)| count), expected, "{variables}");
        }
    }
}
