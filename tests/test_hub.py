"""hf:OWNER/NAME, through the real huggingface_hub, against a local stand-in for the hub and then its cache alone."""

import huggingface_hub
import pytest
from helpers import COMMIT, lerobot_v2, run, serving_as_hub

from support import dino
from support.storage import hub


def test_a_hub_dataset_is_downloaded_once_and_then_works_offline(tmp_path):
    lerobot_v2(tmp_path / "repo/pick")
    with serving_as_hub(tmp_path / "repo", "dataset", tmp_path) as options:
        assert '"episodes": 5' in run("data.py", "check", "hf:lab/arm/pick", "--json", **options).text
        run("data.py", "check", "hf:lab/absent", status=2, **options).refused("cannot be downloaded")
    assert (tmp_path / f"hf/hub/datasets--lab--arm/snapshots/{COMMIT}/pick/meta/info.json").is_symlink()
    options["env"]["HF_HUB_OFFLINE"] = "1"
    assert "lab-arm-frames" in run("data.py", "frames", "hf:lab/arm/pick", **options).text
    run("data.py", "check", "hf:../arm", status=2, **options).refused("is not hf:OWNER/NAME")


@pytest.mark.parametrize(
    ("text", "revision", "inside"),
    [
        ("hf:lab/arm@refs/pr/1", "refs/pr/1", None),
        ("hf:lab/arm@refs/pr/12/a", "refs/pr/12", "a"),
        ("hf:lab/arm@v1/a", "v1", "a"),
    ],
)
def test_a_revision_may_be_a_pull_request(text, revision, inside):
    assert hub.ADDRESS.fullmatch(text).groups() == ("lab/arm", revision, inside)


def test_a_hub_that_does_not_answer_is_asked_for_dino_only_once(monkeypatch):
    asked = []

    def refuse(self, url, **options):
        asked.append(url)
        raise ConnectionError("no route")

    monkeypatch.setattr(type(huggingface_hub.get_session()), "head", refuse)
    monkeypatch.setattr(dino, "whole_model", None)
    assert dino.find_dino("lab/absent", "cpu") is None and len(asked) == 1
