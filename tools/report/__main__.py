"""One self-contained page about some runs: what each does, whether it beats its baselines, and which is better.

bash run.sh report            the runs in $OUTPUT_DIR, or else those beside the one that was trained last
bash run.sh report A B        compare runs, or folders of runs

The scores also go into a CSV file beside the page.
"""

import os
from pathlib import Path

from support import flags
from support.errors import InputError, require, run_main
from support.folder import last_output_dir
from support.logger import say
from support.storage.files import digest, make_folder, slug, write_csv, write_text
from tools.report.comparison import Comparison, by_kind, csv_rows
from tools.report.page import page
from tools.report.runs import Run, find_runs
from tools.report.verdicts import VERBS, margins_of, remarks, verdict


def print_run(run: Run) -> None:
    words, _ = verdict(run)
    say(f"\n{run.name}: {' '.join([words, *remarks(run)])}")
    for margin in margins_of(run):
        score = margin.score
        against = f"{VERBS[margin.outcome]} {margin.key}_{margin.ending} {score.text(margin.baseline_value)}"
        say(f"  {margin.key} {score.text(margin.value)} {against}: {margin.size} ({margin.interval})")
    for file in run.samples().values():
        say(f"  {file}")


def print_comparison(comparison: Comparison) -> None:
    say("\n" + "\n".join([*(f"WARNING: {warning}" for warning in comparison.warnings()), comparison.conclusion()]))
    for recipe in comparison.recipes:
        say(f"  {recipe.name}: {recipe.text(comparison.score)}")
    for name, values in comparison.differing_flags().items():
        say(f"  {name}: {' against '.join(map(str, values))}")


def default_page(paths: list[str]) -> Path:
    """Runs that are named get a page of their own, which replaces neither the report nor another such page."""
    paths = [os.path.abspath(path) for path in paths]
    if paths in ([str(last_output_dir())], [str(flags.output_dir())]):
        return Path(paths[0], "report.html")
    names = "-".join(slug(Path(path).name)[:24] for path in paths[:3])
    return flags.output_dir() / f"{'compare' if len(paths) > 1 else 'report'}-{names}-{digest(paths)[:6]}.html"


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh report")
    parser.add_argument("runs", nargs="*", help="runs' folders, or folders above them")
    parser.add_argument("--to", type=flags.path, help="the page; by default in $OUTPUT_DIR")
    args = parser.parse_args()
    paths = args.runs or [str(last_output_dir())]
    file = Path(args.to or default_page(paths))
    require(file.suffix != ".csv", f"--to {file} is the page, and its CSV file goes beside it: end it in .html")
    runs = find_runs(paths)
    for run in runs:
        print_run(run)
    for own in by_kind(runs).values():
        if len(own) > 1:
            print_comparison(Comparison(own))
    make_folder(file.parent, "--to")
    try:
        write_text(file, page(runs))
        write_csv(file.with_suffix(".csv"), csv_rows(runs))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    say(f"\nreport: {file}\nscores: {file.with_suffix('.csv')}")


if __name__ == "__main__":
    run_main(main)
