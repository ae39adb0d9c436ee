"""The update of Stable-Baselines3's PPO under `gradclip run`, against the same without gradclip."""

import tempfile
from pathlib import Path

from common import duration, interleave, print_table
from stable_baselines3 import PPO

from gradclip.torch import patch

STEPS = 40  # in one update: 256 transitions in batches of 64, for 10 epochs


def agent():
    made = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu")
    return made.learn(256)  # this fills the buffer that `train` reads


def main():
    with tempfile.TemporaryDirectory() as folder:
        ways = {"without gradclip": None, "`run`": [None], "`run --rules`": ["GlobalNorm(0.5)"]}
        train, active = agent().train, []

        def switch_to(name):
            """A patch covers the whole process, so it is put on for each turn, and warmed up."""
            while active:
                active.pop()()
            if ways[name]:
                active.append(patch(*ways[name], log=Path(folder, "run.jsonl")))
            train()

        times = interleave(
            dict.fromkeys(ways, train),
            prepare={name: lambda name=name: switch_to(name) for name in ways},
            seconds=25,
        )
        switch_to("without gradclip")
    plain = times["without gradclip"]
    rows = [[name, duration(x / STEPS), f"{x / plain:.3f}"] for name, x in times.items()]
    print_table(["PPO on CartPole", "One step", "Times the plain one"], rows)


if __name__ == "__main__":
    main()
