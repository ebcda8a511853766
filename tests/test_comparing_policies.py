"""Which policy is better, how sure that is, and the page that shows where each fails."""

import json

import numpy as np
import pytest
import scipy.stats
from helpers import ROOT, browser_page, fits_a_phone, run
from hypothesis import given
from hypothesis import strategies as st

from parts.trials.scores import comparisons, interval_of, pairs_of

CHECKPOINTS = """
import demo_policies
def load(file):
    return getattr(demo_policies, open(file).read())
"""


def rows(**successes):
    return [{"policy": name, "success": np.mean(own), "success_by_episode": own} for name, own in successes.items()]


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_an_interval_is_scipys_however_often_each_episode_is_repeated(values):
    expected = scipy.stats.binomtest(sum(values), len(values)).proportion_ci(method="wilson")
    episodes = np.arange(len(values)).repeat(3).tolist()
    assert interval_of(np.repeat(values, 3), episodes, True) == pytest.approx(expected, abs=1e-6)


@given(st.permutations(range(30)))
def test_each_further_failure_lowers_both_ends_of_an_interval(order):
    episodes = np.arange(10).repeat(3).tolist()
    ends = [interval_of(np.array(order) >= failures, episodes, True) for failures in range(31)]
    assert (np.diff(ends, axis=0) < 0).all()


def test_shared_starts_tell_policies_apart_whose_intervals_overlap():
    better, worse = (np.arange(40) < count for count in (24, 16))
    episodes = list(range(40))
    assert interval_of(worse, episodes, True)[1] > interval_of(better, episodes, True)[0]
    pairs = pairs_of(rows(a=1.0 * worse, b=1.0 * better), episodes)
    assert comparisons(pairs) == ["b beats a (8 episodes to 0)"] and pairs[0]["p"] == pytest.approx(2 / 2**8)
    (pair,) = pairs_of(rows(a=1.0 * worse, b=1.0 * better), [start // 4 for start in episodes])
    assert not pair["differ"]


def test_among_many_equal_policies_a_difference_is_seldom_claimed():
    rng = np.random.default_rng(0)
    trials = [rows(**{name: rng.integers(2, size=60) for name in "abcdef"}) for _ in range(40)]
    assert sum(any(pair["differ"] for pair in pairs_of(own, list(range(60)))) for own in trials) <= 3


def test_one_function_serves_checkpoints_and_the_page_shows_their_failures_first(tmp_path, cache_dir):
    (tmp_path / "demo_policies.py").write_text((ROOT / "docs/demo_policies.py").read_text())
    (tmp_path / "mine.py").write_text(CHECKPOINTS)
    for folder, name in {"<b>good": "expert", "bad": "still"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "last.pt").write_text(name)
    specs = ["mine.py:load:<b>good/last.pt", "mine.py:load:bad/last.pt"]
    words = ["--episodes=12", "--frames=25", "--cache", cache_dir, "--json=s.json", "--out=page", "--true_world=false"]
    text = run("tools/policy.py", *specs, "demo", *words, cwd=tmp_path).text
    assert f"{specs[0]} beats {specs[1]}" in text and "page/policies.html" in text
    result = json.loads((tmp_path / "s.json").read_text())
    good = result["policies"][0]
    with browser_page() as page:
        page.goto((tmp_path / "page/policies.html").as_uri())
        assert page.locator("td:first-child").all_inner_texts() == specs and page.locator("circle").count() == 2
        order = [result["starts"].index(name) for name in page.locator(".start h3").all_inner_texts()]
        assert sorted(order) == list(range(12))
        assert [good["success_by_episode"][start] for start in order] == sorted(good["success_by_episode"])
        last = page.locator(".start").last
        assert f"Success at {good['seconds_by_episode'][order[-1]]:.1f} s" in last.locator("figure").first.inner_text()
        assert last.locator("video").first.evaluate("async video => { await video.play(); return video.duration }") > 1
        assert fits_a_phone(page)
        left, right = (video.bounding_box() for video in last.locator("video").all())
        assert left["x"] < right["x"] and abs(left["y"] - right["y"]) < left["height"]
