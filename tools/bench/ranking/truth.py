"""A task's episodes, policies and true success rates. Each is made once, and kept in the cache."""

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np

from support.storage.files import read_text, write_text
from tools.bench.environments import call, peer_python
from tools.bench.ranking import clones
from tools.bench.ranking.protocol import EPISODES

FOR_POLICY = """from tools.bench.ranking.clones import Clone

"""


class Task:
    def __init__(self, name: str, args: Namespace) -> None:
        self.name = name
        self.peers = args.peers
        self.folder = Path(args.cache, "policy_ranking", name)
        self.policy_file = self.folder / "policies/ranked.py"  # for `run.sh policy`

    def episodes(self, part: str) -> list[Path]:
        return sorted((self.folder / part).glob("*.npz"))

    def places(self, episode: Path) -> np.ndarray:
        """(T, 6): where the object and the goal truly were, in metres."""
        return np.load(self.folder / f"places/{episode.stem}.npy")

    def weights(self, policy: str) -> Path:
        return self.folder / f"policies/{policy}.pt"

    def successes(self, split: str) -> np.ndarray:
        """(policies, starts), in the simulator."""
        files = [self.folder / f"policies/{policy}-{split}.json" for policy in clones.RECIPES]
        return np.array([json.loads(read_text(file)) for file in files], float)

    def call_simulator(self, program: str, *words: str | Path) -> str:
        python = peer_python("metaworld", self.peers)
        return call(python, "-P", "-m", f"tools.bench.ranking.{program}", self.name, *words)

    def simulate(self, part: str) -> None:
        done = self.folder / f"{part}.done"
        if not done.exists():
            print(f"{self.name}: simulating the {part} episodes", flush=True)
            self.call_simulator("simulator", self.folder, part)
            done.touch()

    def prepare(self) -> None:
        self.policy_file.parent.mkdir(parents=True, exist_ok=True)
        self.simulate("demo")
        for policy in clones.RECIPES:
            if not self.weights(policy).exists():
                print(f"{self.name}: training the policy {policy}", flush=True)
                clones.train(self.weights(policy), self.episodes("demo"))
        loads = [f"{policy} = Clone.load({str(self.weights(policy).absolute())!r})\n" for policy in clones.RECIPES]
        write_text(self.policy_file, FOR_POLICY + "".join(loads))
        for part in ("validation", "policy", "random", "test"):
            self.simulate(part)

    def dataset(self, added: int) -> Path:
        """The demonstrations, so many of the policy's episodes, and a fifth as many of random actions."""
        folder = self.folder / f"{self.name}-{added}"
        if not folder.exists():
            unfinished = folder.with_suffix(".tmp")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            random = added * EPISODES["random"] // EPISODES["policy"]
            for file in self.episodes("demo") + self.episodes("policy")[:added] + self.episodes("random")[:random]:
                os.link(file, unfinished / file.name)
            unfinished.rename(folder)
        return folder
