"""LoRA under the Hugging Face Trainer."""

import torch
from network import Network
from peft import LoraConfig, get_peft_model
from task import OUT, SAVE_EVERY, STEPS, batch, report
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return {"rows": torch.tensor(batch(index + 1))}


set_seed(0)
model = get_peft_model(Network(), LoraConfig(r=2, target_modules=["encode", "decode"]))
arguments = TrainingArguments(
    str(OUT),
    max_steps=STEPS,
    per_device_train_batch_size=1,
    train_sampling_strategy="sequential",
    learning_rate=0.01,
    save_steps=SAVE_EVERY,
    save_total_limit=2,
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=Batches())
trainer.train(resume_from_checkpoint=get_last_checkpoint(OUT))
trainer.save_model()
report(model.parameters())
