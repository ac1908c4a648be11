"""Stable-Baselines3's PPO with `CheckpointCallback`. It goes on from the newest save."""

from pathlib import Path

import progress
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

SAVE_EVERY = 64
OUT = Path(progress.OUT)


class Progress(BaseCallback):
    def _on_training_start(self):
        progress.started(self.model.num_timesteps)

    def _on_step(self):
        progress.stepped(self.num_timesteps, SAVE_EVERY)
        return True


game = make_vec_env("CartPole-v1", seed=0)
if saves := [int(path.stem.split("_")[-2]) for path in OUT.glob("rl_model_*_steps.zip")]:
    game = VecNormalize.load(OUT / f"rl_model_vecnormalize_{max(saves)}_steps.pkl", game)
    model = PPO.load(OUT / f"rl_model_{max(saves)}_steps.zip", game, device="cpu")
else:
    model = PPO("MlpPolicy", VecNormalize(game), n_steps=32, batch_size=16, seed=0, device="cpu")
model.learn(
    progress.EPOCHS * SAVE_EVERY - model.num_timesteps,
    callback=[CheckpointCallback(SAVE_EVERY, progress.OUT, save_vecnormalize=True), Progress()],
    reset_num_timesteps=False,
)
model.save(OUT / "final_model")
progress.finished(model.policy.state_dict())
