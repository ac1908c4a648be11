//! What a checkpoint's file holds, going by its name.

use crate::name_of;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    Weights,
    Optimizer,
    /// Anything else, and files that hold both.
    Other,
}

pub fn holds(path: &str) -> Holds {
    let name = name_of(path);
    let is_tensors =
        [".safetensors", ".bin", ".pt", ".pth", ".distcp"].iter().any(|end| name.ends_with(end));
    let under = |start: &str| path.split('/').any(|part| part.starts_with(start));
    match () {
        _ if !is_tensors => Holds::Other,
        _ if under("optimizer") || name.ends_with("_optim_states.pt") => Holds::Optimizer,
        _ if name.ends_with(".safetensors") || name.ends_with("_model_states.pt") => Holds::Weights,
        _ if under("pytorch_model") || under("adapter_model") => Holds::Weights,
        _ => Holds::Other,
    }
}
