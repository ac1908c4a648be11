//! What paths alone say.

use tender_layouts::{Candidate, Holds, holds};

fn series(path: &str) -> Option<String> {
    Candidate::at(path, false).map(|candidate| candidate.series())
}

#[test]
fn numbers_that_move_on_make_one_series_and_siblings_do_not() {
    for (path, expected) in [
        ("checkpoint-500/optimizer.pt", "checkpoint-#"),
        ("lr3/checkpoint-500/model.safetensors", "lr3/checkpoint-#"),
        ("ckpt.pt", "ckpt.pt"),
        ("model_epoch2_loss0.41.pt", "model_epoch#_loss#.#.pt"),
        ("fold1/ckpt_rank_3_step70.pt", "fold1/ckpt_rank_3_step#.pt"),
        ("模型7/model.pth.tar", "模型#/model.pth.tar"),
    ] {
        assert_eq!(series(path).as_deref(), Some(expected));
    }
}

#[test]
fn temporary_files_exports_and_datasets_are_no_candidates() {
    for path in [
        "tmp.pth.tar",
        ".ckpt.pt",
        "ckpt.pt.tmp",
        "pytorch_model.bin",
        "training_args.bin",
        "train.bin",
        "features/000123.pt",
        "checkpoint-final/x",
        "checkpoint-+1/x",
    ] {
        assert_eq!(series(path), None, "{path}");
    }
}

#[test]
fn weights_and_optimizer_state_are_told_apart() {
    let paths = [
        "model-00001-of-00002.safetensors",
        "optimizer.pt",
        "optimizer_0/__0_0.distcp",
        "model.safetensors.index.json",
        "ckpt.pt",
    ];
    assert_eq!(
        paths.map(holds),
        [Holds::Weights, Holds::Optimizer, Holds::Optimizer, Holds::Other, Holds::Other]
    );
}
