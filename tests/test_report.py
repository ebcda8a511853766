"""Margins and their intervals, verdicts, comparisons, and the report in Chromium."""

import csv
import json
import shutil
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import NASTY, ROOT, browser_page, edited_copy, fits_a_phone, lerobot_v2, run, run_sh, summary
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from support import margins, metrics
from support.storage.files import without_paths
from tools.report import charts
from tools.report.comparison import Comparison, Recipe, welch_half_interval
from tools.report.glossary import score_of
from tools.report.runs import find_runs
from tools.report.verdicts import Margin, margins_of, remarks


@pytest.mark.parametrize("episodes", [2, 3, 4, 30])
def test_a_margins_interval_is_the_paired_t_tests_however_many_windows_repeat_an_episode(episodes):
    ours, theirs = torch.rand(2, episodes)
    scores = metrics.Averages()
    for episode in [*range(episodes)] * 5:
        scores.add("error_px", ours[episode], episode)
        scores.add("error_px_copy", theirs[episode], episode)
    result = scores.result()
    expected = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert (result["margin/error_px_copy/low"], result["margin/error_px_copy/high"]) == pytest.approx(
        expected, abs=2e-3
    )
    assert result["margin/error_px_copy/episodes"] == episodes


def test_an_interval_in_decibels_covers_the_true_margin_19_times_in_20():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        errors = rng.gamma(4, 1, (2, 20)) * rng.gamma(4, 1, 20) * [[1e-4], [2e-4]]
        bounds = margins.interval(*({i: [error, 1] for i, error in enumerate(own)} for own in errors), metrics.psnr)
        covered.append(bounds["low"] < 10 * np.log10(2) < bounds["high"])
    assert 0.9 < np.mean(covered) < 0.99


def test_a_scores_margins_stand_together_and_a_scene_types_are_left_out_of_the_verdict():
    keys = ["long/error_px", "long/last_error_px", "type/ramp/error_px", "error_px"]
    scores = {key + ending: 1.0 for ending in ("", "_copy", "_linear") for key in keys}
    found = margins_of(SimpleNamespace(scores=scores, headline="error_px"))
    assert [margin.key for margin in found] == ["error_px"] * 2 + ["long/error_px"] * 2 + ["long/last_error_px"] * 2


def test_seeds_are_compared_by_welchs_interval():
    first, second = [27.9, 28.1, 27.3, 28.4], [25.0, 26.5, 24.1, 25.2, 25.9]
    low, high = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert welch_half_interval(Recipe([], first), Recipe([], second)) == pytest.approx((high - low) / 2, rel=1e-3)


@pytest.mark.parametrize(
    "key, value, baseline, bounds, outcome",
    [
        ("psnr", 18.1431, 18.1421, (0.0005, 0.0015), "ties"),
        ("psnr", 19.0, 18.0, (-0.2, 2.2), "ties"),
        ("psnr", 19.0, 18.0, (0.2, 1.8), "beats"),
        ("psnr", 19.0, 18.0, None, "leads"),
        ("psnr", None, 18.0, None, "loses"),
        ("unseen/error_px", 5.8, 3.4, (2.0, 2.8), "loses"),
        ("error_px", 2.5, 5.3, (-3.0, -2.6), "beats"),
    ],
)
def test_a_win_must_be_both_sure_and_more_than_negligible(key, value, baseline, bounds, outcome):
    assert Margin(key, "copy", value, baseline, bounds, 9).outcome == outcome


@given(st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=50), st.integers(1, 99))
def test_thinning_keeps_spikes_and_ends_and_ticks_span_the_values(values, repeats):
    points = list(enumerate(values * repeats))
    kept = charts.thinned(points, 10)
    assert len(kept) <= 22 and (kept[0], kept[-1]) == (points[0], points[-1])
    assert {min(values), max(values)} <= {value for _, value in kept}
    for ticks in (charts.ticks, charts.logarithmic_ticks):
        marks = ticks(min(values), 5 * max(values))
        assert 2 <= len(marks) <= 9 and marks[0] <= min(values) * 1.001 and marks[-1] >= 4.999 * max(values)


def edit(file, **changes):
    values = json.loads(file.read_text())
    file.write_text(json.dumps(values | changes))


def test_every_run_is_listed_with_the_verdict_that_it_has_earned(train, world_model, tmp_path):
    out = tmp_path / "out"
    train("jepa", out / NASTY, "--data=world:tworoom:30", "--eval_every=3")
    run("train_jepa.py", "--eval_only", "--out", out / NASTY)
    scores = summary(out / NASTY)["eval"]
    assert scores["margin/probe_r2_untrained/episodes"] == 3
    for name in ("diverged", "crashed", "running", "worse at the end"):
        shutil.copytree(world_model, out / name)
    edit(out / "diverged/summary.json", status="diverged")
    (out / "crashed/summary.json").unlink()
    (out / "running/summary.json").unlink()
    edit(out / "worse at the end/summary.json", step=9, eval=summary(world_model)["eval"] | {"psnr": 1.0})
    with open(out / "worse at the end/metrics.jsonl", "a") as file:
        print('{"step": 9, "eval/psnr": 1.0}', file=file)
    with filelock.FileLock(out / "running/.lock"):
        run_sh("report", cwd=tmp_path)

    with browser_page() as page:
        page.goto((out / "report.html").as_uri())
        rows = page.locator(".overview tbody tr")
        expect(rows).to_have_count(6)
        for name, words in {
            "diverged,": "It diverged at step 6",
            "crashed,": "It crashed at step 6",
            "running,": "it is running, at step 6 of 6",
            "worse at the end,": "The scores are from step 9. best.pt is better",
            f"{NASTY}/eval,": "by --eval_only",
        }.items():
            expect(rows.filter(has_text=name)).to_contain_text(words)
        expect(rows.filter(has_text="crashed,")).to_contain_text(f"{summary(world_model)['eval']['psnr']:.1f} dB")
        text = page.inner_text("body")
        assert "It beats every baseline" not in text and "psnr_copy" not in text and ".mp4" not in text
        expect(page.locator(".chart", has_text="PSNR by horizon")).to_contain_text("copying the last frame")
        expect(rows.locator("img, video")).to_have_count(6)
        assert fits_a_phone(page)
        page.set_viewport_size({"width": 320, "height": 700})
        for row in rows.all():
            picture, score = (row.locator(part).bounding_box() for part in ("img, video", ".big"))
            assert picture["x"] + picture["width"] < score["x"]
    run_sh("report", "absent", cwd=tmp_path, status=2).refused("holds no run")


def test_a_comparison_groups_seeds_names_the_better_recipe_and_leaves_the_report_alone(world_model, tmp_path):
    def copy(name, psnr, **flags):
        shutil.copytree(world_model, tmp_path / name)
        edit(tmp_path / name / "config.json", **flags)
        edit(tmp_path / name / "summary.json", eval=summary(world_model)["eval"] | {"psnr": psnr})
        return name

    names = [copy(f"=a{seed}", 20 + seed / 5, seed=seed, lr=0.1) for seed in range(3)]
    names += [copy(f"b{seed}", 25 + seed / 5, seed=seed, lr=0.2) for seed in range(3)]
    text = run("tools/report/__main__.py", *names, cwd=tmp_path).text
    assert "b0, b1, b2 is better than =a0, =a1, =a2, by 5.0 dB of PSNR (25.2 dB against 20.2 dB), which" in text
    assert "lr: 0.2 against 0.1" in text and "WARNING" not in text
    [table] = tmp_path.glob("out/compare-*.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["run"], row["flag/lr"], row["psnr"]) for row in rows[2:4]] == [
        ("b2", "0.2", "25.4"),
        ("'=a0", "0.1", "20"),
    ]
    assert float(rows[0]["recipe_half_interval"]) == pytest.approx(scipy.stats.t.ppf(0.975, 2) * 0.2 / 3**0.5, rel=1e-3)

    text = run("tools/report/__main__.py", "b0", copy("c", 25.05, data=["world:push:9"], lr=0.2), cwd=tmp_path).text
    assert "The data differ (--data)" in text and "too few seeds to tell" in text and "by 0.05 dB" in text
    assert len(list(tmp_path.glob("out/*.html"))) == 2 and not (tmp_path / "out/report.html").exists()

    def compared(*names):
        return run("tools/report/__main__.py", *names, cwd=tmp_path).text

    assert "report-b0-" in compared("b0") and not (tmp_path / "out/report.html").exists()
    assert "25.1 dB, the mean of 25.0 dB with seed 0, 25.2 dB with seed 1." in compared("b0", "b1")
    (tmp_path / copy("killed", 30, lr=0.3) / "summary.json").unlink()
    assert "PSNR of =a0: 20.0 dB with seed 0. Not ranked: killed, crashed at step 6" in compared("killed", "=a0")
    edit(tmp_path / copy("edited", 19.2, lr=0.1) / "code.json", **{"optim.py": "other"})
    text = compared("edited", "=a0")
    assert "(20.0 dB against 19.2 dB)" in text and "the text of optim.py" in text
    assert "(20.0 dB against 16.4 dB)" in compared(copy("unexplained", 16.4, lr=0.1), "=a0")


@pytest.mark.parametrize(
    "text, shown",
    [
        ("/home/a b/c.pt", "c.pt"),
        ("--out=/home/a b/run", "--out=run"),
        ("agent:/home/me/agent-0", "agent:agent-0"),
        (
            "--data was ['/home/a b/arm', 'hf:lab/arm'], now ['/mnt/arm']",
            "--data was ['arm', 'hf:lab/arm'], now ['arm']",
        ),
        ("--text_encoder was /home/a b/t5, now google-t5/t5-small", "--text_encoder was t5, now google-t5/t5-small"),
        ("hf://datasets/lab/arm, gym:ALE/Pong-v5 and arm / 3", "hf://datasets/lab/arm, gym:ALE/Pong-v5 and arm / 3"),
    ],
)
def test_only_absolute_paths_lose_their_folders(text, shown):
    assert without_paths(text) == shown


def test_the_report_holds_no_absolute_path_and_an_evaluation_differs_from_its_run_in_nothing_else(train, tmp_path):
    first, second = tmp_path / "private one/a/run", tmp_path / "private two/b/run"
    train("ctrlworld", first, "--data", lerobot_v2(first.with_name("arm")), "--max_steps=1", "--no_sample_video")
    run("train_ctrlworld.py", "--eval_only", "--out", first)
    assert Comparison(find_runs([str(first)])).differing_flags().keys() == {"eval_only"}

    shutil.copytree(first, second)
    edit(second / "config.json", data=[str(second.with_name("arm"))], init=str(first / "best.pt"))
    edit(second / "summary.json", changes=[f"after step 1, --lpips_weights was None, now {second}/alex.pt"])
    run("tools/report/__main__.py", first, second, "--to", tmp_path / "page.html")
    for name in ("page.html", "page.csv"):
        text = (tmp_path / name).read_text()
        assert "private" not in text and tmp_path.parent.name not in text
        assert all(words in text for words in ("a/run", "b/run", "a/arm", "b/arm", "now alex.pt"))


def test_code_that_changes_in_a_package_beside_the_trainer_or_at_a_resume_is_listed(small, tmp_path):
    (tmp_path / "blocks").mkdir()
    (tmp_path / "blocks/layers.py").write_text("SCALE = 1")
    script = edited_copy(ROOT / "train_moe.py", tmp_path / "idea.py", ("import data\n", "import data, blocks.layers\n"))
    run(script, *small("moe"), "--max_steps=1", "--out", tmp_path / "resumed")
    shutil.copytree(tmp_path / "resumed", tmp_path / "before")
    (tmp_path / "blocks/layers.py").write_text("SCALE = 20")
    script.write_text(script.read_text() + "\n")
    run(script, *small("moe"), "--max_steps=2", "--out", tmp_path / "resumed")
    runs = find_runs([str(tmp_path)])
    assert "Changed: after step 1, the text of idea.py, blocks/layers.py." in remarks(runs[1])
    texts = [name for name in Comparison(runs).differing_flags() if "text" in name]
    assert texts == ["the script's text", "the text of blocks/layers.py"]


def test_small_gaps_keep_their_digits():
    assert score_of("error_px").difference(0.381 - 0.425) == "−0.044 px"
    assert score_of("error_px").text(0.381) == "0.381 px"
