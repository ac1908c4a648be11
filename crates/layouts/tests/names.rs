//! What paths alone say.

use tender_layouts::{Candidate, Form, Holds, Layouts, Pointer, holds, repoint};

fn series(path: &str) -> Option<String> {
    let layouts = Layouts::default();
    let folder =
        layouts.is_named_folder(path).then(|| Candidate { path: path.into(), form: Form::Folder });
    folder.or(layouts.file(path)).map(|candidate| candidate.series())
}

#[test]
fn a_pointer_is_led_to_another_checkpoint_of_its_series_only() {
    let checkpoint = &Candidate { path: "saves/step_20".into(), form: Form::Folder };
    let led = |name: &str, target: &str, is_link| {
        repoint(Pointer { name: name.into(), target: target.into(), is_link }, checkpoint)
            .map(|pointer| pointer.target)
    };
    assert_eq!(led("latest.txt", "out/saves/step_10\n", false).unwrap(), "out/saves/step_20\n");
    assert_eq!(led("last", "/old/saves/step_10", true).unwrap(), "step_20");
    assert_eq!(
        [led("best", "step_10", true), led("latest", "ema_10", true), led("latest", "", false)],
        [None, None, None]
    );
}

#[test]
fn numbers_that_move_on_make_one_series_and_siblings_do_not() {
    for (path, expected) in [
        ("checkpoint-500", "checkpoint-#"),
        ("lr3/checkpoint-500", "lr3/checkpoint-#"),
        ("ckpt.pt", "ckpt.pt"),
        ("model_epoch2_loss0.41.pt", "model_epoch#_loss#.#.pt"),
        ("fold1/ckpt_rank_3_step70.pt", "fold1/ckpt_rank_*_step#.pt"),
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
        "checkpoint-final",
        "run_step1000",
        "optimizer.bin",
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
