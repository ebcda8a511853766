"""Will it work here, what fits, and how long will it take?

bash run.sh doctor [STAGE ...] [--preset P] [--json FILE]

Each trainer takes real steps at its real batch, evaluates, saves and resumes. On a GPU it does so in each precision and
compiled, and its loss is compared with the CPU's.
"""

import shutil
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from sources import open_source
from support import flags
from support.errors import InputError, require, run_main
from support.launch.cluster import variable
from support.logger import say
from support.storage import scripts
from support.storage.files import make_folder, to_json, write_text
from support.storage.scripts import STOCK_KINDS
from tools.doctor.checks import Examination, Result, went_well
from tools.doctor.plans import plan_for
from tools.doctor.trials import attempt, describe_device


def parse_args() -> Namespace:
    parser = flags.ArgumentParser(__doc__, "run.sh doctor")
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STOCK_KINDS)}; by default all")
    parser.add_argument("--preset", choices=flags.PRESETS, help="by default tiny on CPU and MPS, else small")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, mps or another accelerator")
    parser.add_argument("--data", type=flags.source, help="for the trainers that it can feed; by default DATA_ROOT")
    parser.add_argument("--json", type=flags.path, help="write every figure here")
    parser.add_argument("--minutes", type=flags.real(0.1), default=7.5, help="time limit; later checks are left out")
    args = parser.parse_intermixed_args()
    args.data = args.data or (flags.source(variable("DATA_ROOT")) if variable("DATA_ROOT") else None)
    args.preset = args.preset or variable("PRESET") or None
    require(
        set(args.stages) <= set(STOCK_KINDS), f"the stages are {', '.join(STOCK_KINDS)}, not {' '.join(args.stages)}"
    )
    require(not args.json or Path(args.json).parent.is_dir(), f"--json {args.json}: its folder does not exist")
    return args


def words_for(stage: str, args: Namespace) -> list[str]:
    words = {"preset": args.preset, "device": args.device}
    declaration = scripts.declaration_in(scripts.stock(stage))
    if args.data and declaration and not open_source(args.data).lacks(declaration.needs):
        words["data"] = args.data
    if stage in ("tokenizer", "ctrlworld"):
        words["lpips_weights"] = variable("LPIPS_WEIGHTS")
    return flags.as_words(words)


def examine(examinations: list[Examination], machine: Result) -> None:
    """What matters most comes first, for every trainer, in case the time runs out."""
    default, *others = machine["precisions"]
    for examination in examinations:
        examination.take_steps(default, default)
    if not machine["is_gpu"]:
        for examination in examinations:
            examination.take_steps(f"{default}, resumed", default)
        return
    for examination in examinations:
        for precision in others:
            examination.take_steps(precision, precision)
    for examination in examinations:
        examination.compare_with_cpu()
    for examination in examinations:
        examination.find_largest_batch()
    for examination in examinations:
        examination.take_steps(f"{default}, compiled", default, compiled=True)


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def lines_of(stage: str, report: Result) -> list[str]:
    lines = [f"{stage}: {report['max_steps']:,} steps at a batch of {report['batch_size']}"]
    for name, trial in report["trials"].items():
        if not went_well(trial):
            lines.append(f"  {name:<15} " + ("FAILED" if "error" in trial else f"not run: {trial['not_run']}"))
            continue
        gap = report.get("against_cpu", {}).get(name, {}).get("gap")
        cells = [trial["batch_size"], f"{trial['peak_memory_gb']:.1f}", f"{1000 * trial['step_seconds']:,.0f}"]
        at_most = "≤ " * (trial["batch_size"] < report["batch_size"])  # the optimizer's time is scaled up with the rest
        cells += [percent(trial["flops_share"]), percent(trial["data_wait"]), f"{at_most}{trial['hours']:,.2f}"]
        lines.append(row_of(name, [*cells, "" if gap is None else f"{gap:.2%}"]))
    if "largest_batch" in report:
        lines.append(f"  the largest batch that was seen to fit: {report['largest_batch']}")
    for name, check in report.get("against_cpu", {}).items():
        if "not_run" in check:
            lines.append(f"  {name} against the CPU: {check['not_run']}")
    return lines + [f"  {text}" for text in report["notes"]]


def row_of(name: str, cells: list[str | int]) -> str:
    return f"  {name:<15}" + "".join(f"{cell:>10}" for cell in cells).rstrip()


def main() -> int:
    args = parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    parent = flags.output_dir([])
    make_folder(parent, "OUTPUT_DIR")
    log = parent / "doctor.log"
    log.write_text("")
    machine = attempt(describe_device, args.device, seconds=120, log=log)
    if not went_well(machine):
        raise InputError(machine.get("error", "the device does not answer").removeprefix("InputError: "))
    args.preset = args.preset or ("small" if machine["is_gpu"] else "tiny")

    folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=parent))  # saves go where a real run's would
    try:
        with redirect_stdout(sys.stderr):
            stages = dict.fromkeys(args.stages or STOCK_KINDS)
            plans = [plan_for(stage, words_for(stage, args), folder) for stage in stages]
        examinations = [Examination(plan, machine, deadline, log) for plan in plans]
        examine(examinations, machine)
    finally:
        shutil.rmtree(folder, ignore_errors=True)

    reports = {examination.plan.stage: examination.report for examination in examinations}
    failures = [failure for examination in examinations for failure in examination.failures()]
    say(f"\n--preset {args.preset} on {machine['hardware']}, with {machine['memory_gb']:.0f} GB; {machine['versions']}")
    say(row_of("", ["batch", "peak GB", "step, ms", "of peak", "data wait", "hours", "from CPU" * machine["is_gpu"]]))
    for stage, report in reports.items():
        say("\n".join(lines_of(stage, report)))
    say("\n".join([*(f"FAILED: {text}" for text in failures), f"see {log}"]) if failures else "nothing failed")
    if args.json:
        everything = {"preset": args.preset, "machine": machine, "trainers": reports, "failures": failures}
        write_text(Path(args.json), to_json(everything, indent=2))
    return 1 if failures else 0


if __name__ == "__main__":
    run_main(main)
