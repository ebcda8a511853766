"""The world model's ranking, through a user's own commands, beside the rankings that need no world model."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from support.storage.files import ROOT, read_json, to_json, write_text
from support.storage.store import read_note
from tools.bench.environments import call
from tools.bench.ranking import clones, probe
from tools.bench.ranking.protocol import MAX_STEPS
from tools.bench.ranking.truth import Task
from tools.bench.runs import seeds_of

Scores = dict[str, float]
STAGES = ("tokenizer", "ctrlworld")  # the second alone would train both, and give only itself the seed


def pearson(estimated: np.ndarray, true: np.ndarray) -> float:
    """0 for estimates that are all alike, since they say nothing."""
    return float(np.corrcoef(estimated, true)[0, 1]) if np.ptp(estimated) and np.ptp(true) else 0.0


def mmrv(estimated: np.ndarray, true: np.ndarray) -> float:
    """SIMPLER's mean maximum rank violation (arXiv 2405.05941).

    For each policy, it takes the largest gap in true success to another that is ordered wrongly against it.
    """
    is_violated = (estimated[:, None] < estimated) != (true[:, None] < true)
    return float((np.abs(true[:, None] - true) * is_violated).max(1).mean())


def ranking_scores(estimated: np.ndarray, true: np.ndarray) -> Scores:
    return {"pearson": pearson(estimated, true), "mmrv": mmrv(estimated, true)}


def rate_scores(rates: np.ndarray, true: np.ndarray) -> Scores:
    return ranking_scores(rates, true) | {"error": float(np.abs(rates - true).mean())}


def mean_of(rows: list[Scores]) -> Scores:
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def direct_testing(trials: np.ndarray, true: np.ndarray, episodes: int) -> Scores:
    """The mean scores of sharing so many real episodes among the policies, which start from the same scenes.

    `trials` are (policies, starts), from other starts than the truth's. A policy that gets no episode gets the mean.
    """
    rng = np.random.default_rng(0)
    policies, starts = trials.shape
    rows = []
    for _ in range(1000):
        counts = rng.permutation(np.bincount(np.arange(episodes) % policies, minlength=policies))
        is_tried = rng.permutation(starts) < counts[:, None]
        successes = (trials * is_tried).sum(1)
        rates = np.where(counts, successes / counts.clip(1), successes.sum() / episodes)
        rows.append(rate_scores(rates, true))
    return mean_of(rows)


def run_sh(*words: Any, run: Path, args: Namespace, **variables: str) -> None:
    variables |= {"OUTPUT_DIR": str(run), "CACHE_DIR": str(args.cache), "PRESET": args.preset}
    call("bash", ROOT / "run.sh", *words, "--device", args.device, PYTHON=sys.executable, **variables)


def train_world_model(task: Task, added: int, seed: int, args: Namespace) -> tuple[Path, float]:
    """Its folder, and the minutes that it trained for. A run that was stopped goes on, and a finished one is kept."""
    run = Path(args.out, "policy_ranking", f"{task.name}-{added}-{seed}")
    summaries = [run / stage / "summary.json" for stage in STAGES]
    for stage, summary in zip(STAGES, summaries):
        if read_note(summary).get("status") != "done":
            print(f"{task.name}: training {summary.parent}", flush=True)
            run_sh(stage, "--seed", seed, run=run, args=args, DATA_ROOT=str(task.dataset(added)))
    return run, sum(read_json(summary)["train_seconds"] for summary in summaries) / 60


def imagined_successes(task: Task, policies: list[str], run: Path, folder: Path, args: Namespace) -> list[list[float]]:
    """(policies, starts), in the world model."""
    words = ["--starts", task.folder / args.split, "--frames", MAX_STEPS // clones.CARRIED_OUT, "--videos", 4]
    words += ["--json", folder / "policy.json", "--out", folder / "videos"]
    run_sh("policy", *policies, run / "ctrlworld", *words, run=run, args=args)
    return [row["success_by_episode"] for row in read_json(folder / "policy.json")["policies"]]


def imagine(task: Task, added: int, seed: int, args: Namespace) -> dict[str, Any]:
    folder, minutes = train_world_model(task, added, seed, args)
    result = folder / f"{args.split}.json"
    if not result.exists():
        print(f"{task.name}: running the policies", flush=True)
        policies = [f"{task.policy_file}:{name}" for name in clones.RECIPES]
        imagined = imagined_successes(task, policies, folder, folder, args)
        found = probe.errors(folder / "tokenizer/best.pt", task, added, args.split)
        write_text(result, to_json({"imagined": imagined, "measured": found | {"train_minutes": minutes}}))
    return read_json(result)


def score_task(task: Task, added: int, args: Namespace) -> dict[str, Any]:
    truth = task.successes(args.split)
    true = truth.mean(1)
    by_seed = []
    rates = []
    for seed in seeds_of(args):
        result = imagine(task, added, seed, args)
        imagined = np.array(result["imagined"])
        rates.append(imagined.mean(1))
        same_verdict = float((imagined == truth).mean())
        by_seed.append(rate_scores(rates[-1], true) | {"same_verdict": same_verdict} | result["measured"])
        print(f"{task.name}, {added} added, seed {seed}: {in_words(by_seed[-1])}", flush=True)

    losses = np.array([clones.validation_loss(task.weights(name), task.episodes("demo")) for name in clones.RECIPES])
    rivals = {"validation_loss": ranking_scores(-losses, true)}
    if added:
        other_split = "validation" if args.split == "test" else "test"
        rivals["direct_testing"] = direct_testing(task.successes(other_split), true, added)
    columns = zip(clones.RECIPES, true, np.mean(rates, 0), losses)
    policies = {name: {"true": rate, "imagined": guess, "validation_loss": loss} for name, rate, guess, loss in columns}
    return {"world_model": mean_of(by_seed)} | rivals | {"by_seed": by_seed, "policies": policies}


def in_words(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in scores.items())


def measure(args: Namespace) -> dict[str, Any]:
    """The world model's scores with the most added episodes, as means over tasks and seeds, and then all the rest."""
    tasks = [Task(name, args) for name in args.tasks]
    for task in tasks:
        task.prepare()
    curve = {}
    for added in sorted(args.added):
        by_task = {task.name: score_task(task, added, args) for task in tasks}
        rows = list(by_task.values())
        judges = [name for name in ("world_model", "validation_loss", "direct_testing") if name in rows[0]]
        curve[added] = {name: mean_of([row[name] for row in rows]) for name in judges}
    rivals = {name: scores for name, scores in curve[added].items() if name != "world_model"}
    details = {"tasks": by_task, "by_added_episodes": curve}
    return {"no_ratio": "these are scores of a ranking"} | curve[added]["world_model"] | rivals | {"details": details}
