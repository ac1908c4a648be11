"""`export_saves.py FOLDER` trains a tiny Llama for two steps, and saves it with each real tool.

For each kind of save, `FOLDER/KIND` gets:

    checkpoint/    what the tool wrote, and nothing else
    config.json    the model's configuration
    reference.pt   `weights`, gathered from the live model, and its `logits` for `tokens`

DeepSpeed and Lightning are left out if they are not installed. The two ranks are forked, so that
the frameworks are imported once.
"""

import importlib.util
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM

OUT = Path(sys.argv[1])
RANKS, STEPS = 2, 2
TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35, 89, 79]])
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed")

if HAS_DEEPSPEED:
    import deepspeed


def llama(tied=False):
    """Its sizes are odd, so that two ranks' shards are uneven or padded."""
    torch.manual_seed(0)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=101,
        hidden_size=27,
        intermediate_size=37,
        num_hidden_layers=2,
        num_attention_heads=3,
        num_key_value_heads=1,
        head_dim=10,
        max_position_embeddings=16,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def adamw(model):
    """With two groups, so that the optimizer's order of parameters is not the model's."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1]},
        {"params": [weight for weight in trained if weight.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


def loss(model):
    tokens = torch.randint(101, (1, 8))
    return model(input_ids=tokens, labels=tokens).loss


def train(model):
    optimizer = adamw(model)
    for _ in range(STEPS):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def checkpoint(kind):
    (OUT / kind / "checkpoint").mkdir(parents=True, exist_ok=True)
    return OUT / kind / "checkpoint"


def write_reference(kind, weights, tied=False, trained_as=torch.float32):
    """The logits are computed in fp32, from the weights as the forward pass saw them."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    weights = {name: weight.detach().clone() for name, weight in weights.items()}
    model = llama(tied).eval()
    model.load_state_dict({name: weights[name].to(trained_as) for name in model.state_dict()})
    with torch.no_grad():
        reference = {"weights": weights, "tokens": TOKENS, "logits": model(TOKENS).logits}
    torch.save(reference, OUT / kind / "reference.pt")
    model.config.save_pretrained(OUT / kind)


def save_fsdp(kind, mesh, tied=False):
    model = llama(tied)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    weights, moments = get_state_dict(model, train(model))
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=checkpoint(kind))
    write_reference(kind, {name: shard.full_tensor() for name, shard in weights.items()}, tied)


def save_columns(kind, mesh):
    """Matrices are split by column, as tensor parallelism splits some. Vectors are replicated."""
    model = llama()
    train(model)
    weights = model.state_dict()
    shards = {
        name: distribute_tensor(weight, mesh, [Shard(1)]) if weight.dim() == 2 else weight
        for name, weight in weights.items()
    }
    dcp.save({"model": shards, "step": STEPS}, checkpoint_id=checkpoint(kind))
    write_reference(kind, weights)


def save_zero(kind, stage, dtype=torch.float32, mixed=False, **settings):
    """A mixed model has tied embeddings, frozen parameters, and two buffers that Llama lacks."""
    model = llama(tied=mixed)
    if mixed:
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
        model.model.norm.requires_grad_(False)
        model.model.register_buffer("extra_counts", torch.tensor([2**40 + 1, -3, 5]))
        model.model.register_buffer("extra_scales", torch.rand(3, 5))
    # With small subgroups, stage 3 splits a group of parameters over several flat tensors.
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "sub_group_size": 2_000}
    if mixed and stage == 2:
        # These pad and reorder the parameters within a group.
        zero |= {"parameter_alignment": True, "round_robin_gradients": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        **settings,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    for _ in range(STEPS):
        engine.backward(loss(engine))
        engine.step()
    engine.save_checkpoint(checkpoint(kind))

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.requires_grad:
            weights[name] = deepspeed.utils.safe_get_full_fp32_param(weight)
    engine.destroy()
    write_reference(kind, weights, mixed, dtype)


def save_on_rank(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_SIZE": RANKS}
    os.environ.update({name: str(value) for name, value in place.items()})
    meeting = (OUT / "rendezvous").absolute().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    save_fsdp("fsdp", mesh)
    save_fsdp("fsdp-tied", mesh, tied=True)
    save_columns("dcp-columns", mesh)
    if HAS_DEEPSPEED:
        # Gloo does the same work, and needs no compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        for stage in (1, 2, 3):
            save_zero(f"zero{stage}", stage)
            save_zero(f"zero{stage}-bf16", stage, torch.bfloat16)
            save_zero(f"zero{stage}-mixed", stage, mixed=True)
            save_zero(f"zero{stage}-mixed-bf16", stage, torch.bfloat16, mixed=True)
        # This selects DeepSpeed's BF16_Optimizer, whose files do not name their stage.
        save_zero(
            "zero1-accumulated-bf16", 1, torch.bfloat16, data_types={"grad_accum_dtype": "fp32"}
        )
    dist.barrier()
    dist.destroy_process_group()


def save_plain(kind, tied=False):
    model = llama(tied)
    optimizer = train(model)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": STEPS}
    torch.save(state, checkpoint(kind) / "ckpt.pt")
    write_reference(kind, model.state_dict(), tied)


def save_lightning(kind):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, tied=False):
            super().__init__()
            self.save_hyperparameters()
            self.model = llama(tied)

        def training_step(self, batch):
            return loss(self.model)

        def configure_optimizers(self):
            return adamw(self.model)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = ModelCheckpoint(checkpoint(kind), every_n_train_steps=STEPS)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[saving], **quiet)
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(range(STEPS)))
    write_reference(kind, module.model.state_dict())


OUT.mkdir(parents=True, exist_ok=True)
torch.multiprocessing.start_processes(save_on_rank, nprocs=RANKS, start_method="fork")
save_plain("torch")
save_plain("torch-tied", tied=True)
if importlib.util.find_spec("lightning"):
    save_lightning("lightning")
