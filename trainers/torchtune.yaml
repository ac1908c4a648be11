# torchtune_job.py gives the rest on the command line.
model:
  _component_: torchtune_job.model
tokenizer:
  _component_: torchtune_job.tokenizer
dataset:
  _component_: torchtune_job.dataset
metric_logger:
  _component_: torchtune_job.Progress
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  model_type: LLAMA2
optimizer:
  _component_: torch.optim.AdamW
  lr: 1e-3
loss:
  _component_: torch.nn.CrossEntropyLoss
resume_from_checkpoint: false
seed: 0
shuffle: true
max_steps_per_epoch: null
gradient_accumulation_steps: 1
optimizer_in_bwd: false
compile: false
device: cpu
dtype: fp32
