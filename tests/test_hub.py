"""hf:OWNER/NAME, through the real huggingface_hub, against a local stand-in for the hub and then its cache alone."""

from helpers import COMMIT, lerobot_v2, run, serving_as_hub


def test_a_hub_dataset_is_downloaded_once_and_then_works_offline(tmp_path):
    lerobot_v2(tmp_path / "repo/pick")
    with serving_as_hub(tmp_path / "repo", "dataset", tmp_path) as options:
        assert '"episodes": 5' in run("data.py", "check", "hf:lab/arm/pick", "--json", **options).text
        run("data.py", "check", "hf:lab/absent", status=2, **options).refused("cannot be downloaded")
    assert (tmp_path / f"hf/hub/datasets--lab--arm/snapshots/{COMMIT}/pick/meta/info.json").is_symlink()
    options["env"]["HF_HUB_OFFLINE"] = "1"
    assert "lab-arm-frames" in run("data.py", "frames", "hf:lab/arm/pick", **options).text
    run("data.py", "check", "hf:../arm", status=2, **options).refused("is not hf:OWNER/NAME")
