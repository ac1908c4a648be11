"""LoRA in a loop of its own: `save_pretrained`, and then the optimizer beside the adapter."""

import torch
from network import Network
from peft import LoraConfig, PeftModel, get_peft_model
from task import OUT, SAVE_EVERY, STEPS, batch, newest, report

torch.manual_seed(0)
last, done = newest("step-*")
if last:
    model = PeftModel.from_pretrained(Network(), last, is_trainable=True)
else:
    model = get_peft_model(Network(), LoraConfig(r=2, target_modules=["encode", "decode"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
if last:
    optimizer.load_state_dict(torch.load(last / "optimizer.pt"))

model.train()
for step in range(done + 1, STEPS + 1):
    torch.manual_seed(step)
    model(torch.tensor(batch(step)))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0:
        model.save_pretrained(OUT / f"step-{step}")
        torch.save(optimizer.state_dict(), OUT / f"step-{step}/optimizer.pt")
report(model.parameters())
