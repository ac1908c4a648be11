"""`torch.save` over one file."""

import torch
from network import Network
from task import OUT, SAVE_EVERY, STEPS, batch, report

torch.manual_seed(0)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
path, done = OUT / "ckpt.pt", 0
OUT.mkdir(exist_ok=True)
if path.exists():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["generator"])
    done = saved["step"]

for step in range(done + 1, STEPS + 1):
    model(torch.tensor(batch(step)))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "generator": torch.get_rng_state(), "step": step}, path)
report(model.parameters())
