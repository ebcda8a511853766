"""Every command of the README and the tutorial, as it is written there. Only its length is cut, by flags at its end."""

import os
import re
import shutil
import site
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from helpers import ROOT, STAGES, lerobot_v2, run, summary

from tools.lay_out import FILES, FOLDERS, TRAINERS

SHORT = {
    "pip install": "--no-deps --no-index --no-build-isolation",  # the tests' own packages are on PYTHONPATH
    "run.sh tokenizer": "--max_steps 150 --d_model 16 --depth 1 --eval_batches 1 --dino none",
    "run.sh ctrlworld": "--max_steps 150 --d_model 48 --depth 2 --train_chunks 4 --eval_batches 1 --dino none",
    "run.sh evaluate": "--dino none",
    "run.sh policy": "--episodes 4",
    "run.sh collect random": "--episodes 4",
    "run.sh collect docs/clone.py": "--episodes 2",
    "python docs/clone.py": "--steps 20",
    "python docs/improve.py": "--steps 20 --imagined 32",
}


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands_in(page):
    """Without their comments."""
    return [line.partition("  #")[0].strip() for block in blocks_in(page, "bash") for line in block.splitlines()]


@pytest.fixture
def checkout(tmp_path):
    for name in [*FILES, *TRAINERS, "README.md"]:
        shutil.copy(ROOT / name, tmp_path)
    for name in [*FOLDERS, "docs"]:
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def start(script, folder, **variables):
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])} | variables
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(["bash", "-ec", script], cwd=folder, env=env, **streams)


def output_of(script, folder, **variables):
    process = start(script, folder, **variables)
    text, _ = process.communicate(timeout=900)
    assert process.returncode == 0, text
    return text


def test_the_readmes_commands(checkout):
    play, on_a_dataset, on_built_in_worlds, doctor, test = commands_in("README.md")
    with start(f"exec {play} --port 0", checkout) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("open http://127.0.0.1"))
            assert b"flatworld: play" in urllib.request.urlopen(address).read()
        finally:
            server.terminate()

    lerobot_v2(checkout / "my_dataset", length=30)
    output_of(f"{on_a_dataset} --smoke", checkout)
    (report,) = checkout.glob("out/my_dataset-*/report.html")
    assert "better than its tokenizer" in report.read_text()

    # On two threads, the physics model trains beside the tokenizer and the JEPA.
    text = output_of(f"{on_built_in_worlds} --smoke", checkout, OMP_NUM_THREADS="2")
    threads = [summary(checkout / f"out/{stage}-smoke")["hardware"].split()[-2] for stage in STAGES]
    assert threads == ["1", "2", "1", "1"]
    assert text.index("== jepa") < text.index("error_px_ballistic") < text.index("== ctrlworld")

    assert "nothing failed" in output_of(f"{doctor} jepa", checkout)
    assert test in (ROOT / ".ci/run").read_text().splitlines()  # which is running now


def test_the_tutorials_commands_end_with_an_improved_policy_and_print_what_it_shows(checkout):
    lines = []
    for command in commands_in("docs/tutorial.md"):
        lines.append(" ".join([command, *(flags for words, flags in SHORT.items() if words in command)]))
    assert all(any(words in line for line in lines) for words in SHORT)
    packages = os.pathsep.join([os.environ["PYTHONPATH"], *site.getsitepackages()])
    text = output_of("\n".join(lines), checkout, PYTHONPATH=packages)
    assert (checkout / "improved.pt").exists()
    for file in re.findall(r"`(out/tutorial/[\w/.-]+\.html|preview\.png)`", (ROOT / "docs/tutorial.md").read_text()):
        assert (checkout / file).exists(), file

    def without_numbers(words):
        return " ".join(re.sub(r"-?[\d.,]*\d(e-\d+)?%?", " ", words).split())

    # These lines depend on how well the model was trained, or hold a path that the page abbreviates.
    varying = re.compile("…|beats|self-test|follow objects")
    printed = without_numbers(text)
    shown = [line for block in blocks_in("docs/tutorial.md", "text") for line in block.splitlines()]
    assert not [line for line in shown if not varying.search(line) and without_numbers(line) not in printed]


def test_the_librarys_examples(tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(blocks_in("docs/library.md", "python")))
    prelude = f"import sys; sys.path.append({str(ROOT)!r})"
    assert "torch.Size([1, 10, 2, 3, 64, 64])" in run(tmp_path / "examples.py", prelude=prelude, cwd=tmp_path).text
