"""Where a flag's value comes from, with flags that a user has added in plain argparse."""

import contextlib
import json

import pytest
import torch

import train_ctrlworld
import train_jepa
import train_moe
import train_tokenizer
from support import flags
from support.errors import InputError

pytestmark = pytest.mark.quick


def parse(*words):
    parser = flags.ArgumentParser("A user's trainer.")
    flags.add_common_flags(parser)
    parser.aliases = {"blocks": "keep"}
    parser.add_argument("--width", type=int)
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--use-ema", action="store_true")
    parser.add_argument("--tags", nargs="*", default=["a"])
    return flags.parse(parser, words, "mine.py", "mine", {"width": (1, 2, 3)})


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_preset_gives_way_to_a_config_and_that_to_the_command_line(tmp_path):
    (tmp_path / "c.json").write_text('{"width": 7, "lr": 0.5}')
    assert parse("--preset=small").width == 2
    assert parse("--preset=small", "--config=c.json").width == 7
    args = parse("--width=9", "--config=c.json", "--max-steps", "2e3")
    assert (args.width, args.lr, args.max_steps) == (9, 0.5, 2000)
    assert args.given == {"width", "lr", "max_steps", "config"}


def test_a_users_own_flags_win_over_aliases_and_survive_a_config(tmp_path):
    args = parse("--blocks=5", "--use-ema", "--tags")
    assert (args.blocks, args.keep, args.use_ema, args.tags) == (5, 3, True, [])
    (tmp_path / "c.json").write_text(json.dumps(vars(args)))
    assert vars(parse("--config=c.json")) == vars(args) | {"config": str(tmp_path / "c.json")}


@pytest.mark.parametrize(
    "trainer, words",
    [
        (train_tokenizer, ["--task_weighting=targeted", "--targeted_tasks", "a b", "c"]),
        (train_ctrlworld, ["--text_cond=false", "--cameras", "one"]),
        (train_jepa, ["--trm=hybrid", "--geometry=lewm"]),
        (train_moe, ["--holdout_types"]),  # an empty list
    ],
)
def test_every_flag_survives_config_json(tmp_path, trainer, words):
    args = trainer.parse_args(words)
    (tmp_path / "c.json").write_text(json.dumps(vars(args)))
    assert vars(trainer.parse_args(["--config=c.json"])) == vars(args) | {"config": str(tmp_path / "c.json")}
    assert {"d_model", "depth"} <= set(args.with_role("network")) <= set(vars(args))


def test_a_preset_for_a_flag_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match="has depht"):
        flags.parse(flags.ArgumentParser(None), [], "mine.py", "mine", {"depht": (1, 2, 3)})


def test_parsing_binds_no_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.delattr(torch.accelerator, "set_device_index")
    monkeypatch.delattr(torch.cuda, "is_bf16_supported")
    for trainer in (train_tokenizer, train_ctrlworld, train_jepa, train_moe):
        assert trainer.parse_args([]).preset == "small"


TRAINERS = [train_tokenizer, train_ctrlworld, train_jepa, train_moe]
CHOOSE_A_RECIPE = {"arch", "backbone", "encoder", "geometry", "stored_latents", "smoke"}
FOLLOW = {"total_batch": "batch_size", "batch_size": "total_batch", "bf16": "precision"}  # two ways to say one thing


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_flag_changes_nothing_but_itself(trainer):
    fixed = ["--max_steps=5"]  # the physics model would derive them from its batch
    defaults = vars(trainer.parse_args(fixed))
    tried = {name: 2 * value or type(value)(1) for name, value in defaults.items() if type(value) in (int, float)}
    tried |= {name: not value for name, value in defaults.items() if type(value) is bool}
    accepted = 0
    for name, value in (tried | {"data": "world:push"}).items():
        with contextlib.suppress(InputError):
            args = vars(trainer.parse_args([*fixed, f"--{name}={value}"]))
            changed = {key for key in args if args[key] != defaults[key]}
            assert changed <= {name, FOLLOW.get(name)} or name in CHOOSE_A_RECIPE, name
            assert name in changed, name  # it is not put back without a word
            accepted += 1
    assert accepted > 25


@pytest.mark.parametrize(
    "trainer, words, remedy",
    [
        (train_tokenizer, ["--dropout=0"], "add --arch anchored"),
        (train_ctrlworld, ["--backbone=mlp", "--n_heads=2"], "add --backbone dit"),
        (train_ctrlworld, ["--backbone=mlp", "--num_frames=5"], "add --backbone dit"),
        (train_ctrlworld, ["--beta2=0.9"], "edit its row in RECIPES"),
        (train_jepa, ["--n_points=4"], "add --encoder points"),
        (train_jepa, ["--encoder_heads=4"], "add --encoder vit"),
        (train_jepa, ["--geometry=euclidean", "--cone_weight=5"], "for --geometry hyperbolic"),
        (train_jepa, ["--trm_weight=1"], "add --trm hybrid"),
        (train_ctrlworld, ["--backbone=mlp", "--keep_first=1"], "give a --num_history above 1"),
        (train_ctrlworld, ["--sigma_min=0.1"], "raise --sample_steps"),
        (train_tokenizer, ["--targeted_alpha=0.9"], "add --task_weighting targeted"),
        (train_jepa, ["--batch_size=8", "--total_batch=32"], "give --batch_size or --total_batch"),
        (train_ctrlworld, ["--bf16", "--precision=fp32"], "--precision sets"),
        (train_ctrlworld, ["--num_workers=0", "--worker_processes"], "--num_workers is 0"),
        (train_moe, ["--max_steps=10", "--token_budget=1000"], "--max_steps sets"),
        (train_moe, ["--min_lr=0", "--min_lr_ratio=0.5"], "--min_lr decides"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_with_the_flag_to_add(trainer, words, remedy):
    with pytest.raises(InputError, match=remedy):
        trainer.parse_args(words)


def test_only_mmbench2_looks_in_its_own_folders(tmp_path):
    (tmp_path / "data/expert-shards").mkdir(parents=True)
    assert train_tokenizer.parse_args([]).data[0].startswith("world:")
    assert train_tokenizer.parse_args(["--arch=mmbench2"]).data == [str(tmp_path / "data/expert-shards")]
