"""Which run a tool takes when none is named, and which files it refuses."""

import os
import shutil
import zipfile

import pytest
import torch
from helpers import run

from parts.trials.starts import find_checkpoint
from support import checkpoints, flags
from support.errors import InputError
from tools.agent import read_agent
from train_ctrlworld import WorldModel


def test_a_tool_takes_the_run_that_was_trained_last_unless_a_variable_names_another(world_model, monkeypatch):
    folders = [flags.output_dir(data) for data in ([], ["/my/dataset"], ["gym:CartPole-v1"])]
    for folder in folders:
        shutil.copytree(world_model, folder / "ctrlworld")
    for number, folder in enumerate([*folders, folders[0], folders[1]]):
        os.utime(folder / "ctrlworld/train.log", (0, 4e9 + number))
        assert find_checkpoint(None) == folder / "ctrlworld/best.pt"
    run("tools/report/__main__.py")
    assert [(folder / "report.html").exists() for folder in folders] == [False, True, False]
    monkeypatch.setenv("DATA_ROOT", "gym:CartPole-v1")
    assert find_checkpoint(None) == folders[2] / "ctrlworld/best.pt"
    monkeypatch.setenv("OUTPUT_DIR", "out")
    assert find_checkpoint(None) == folders[0] / "ctrlworld/best.pt"


def test_an_agent_with_a_byte_flipped_is_refused_or_is_as_it_was(tmp_path):
    weights = torch.rand(50)
    checkpoints.write(tmp_path / "agent.pt", {"kind": "agent", "format": 3, "actor": weights})
    whole = (tmp_path / "agent.pt").read_bytes()
    refused = 0
    index = whole.index(b"PK\1\2")  # where the archive's list of entries begins
    for place in [*range(0, index, 8), *range(index, len(whole))]:
        (tmp_path / "agent.pt").write_bytes(whole[:place] + bytes([whole[place] ^ 0x18]) + whole[place + 1 :])
        try:
            assert torch.equal(read_agent(tmp_path)["actor"], weights), place
        except InputError:
            refused += 1
    assert refused > weights.nbytes / 8


@pytest.mark.parametrize("name", ["best.pt", "success.pt"])
def test_a_runs_file_with_a_flipped_weight_or_unzipped_is_refused(name, world_model, tmp_path):
    shutil.copy(world_model / "best.pt", tmp_path)
    shutil.copy(world_model / "latest.pt", tmp_path)
    checkpoints.write(tmp_path / "success.pt", {"kind": "success", "format": 1, "sees": "", "model": torch.rand(999)})
    file = tmp_path / name
    with zipfile.ZipFile(file) as archive:
        weights = archive.read("archive/data/0")
        archive.extractall(tmp_path / "unzipped")
    file.write_bytes(file.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:], 1))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        WorldModel.load(tmp_path)
    file.unlink()
    (tmp_path / "unzipped").rename(file)
    with pytest.raises(InputError, match=f"{name} has been unzipped"):
        WorldModel.load(tmp_path)
