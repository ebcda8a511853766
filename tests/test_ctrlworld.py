import av
import numpy as np
import pytest
import torch
from helpers import SHARED, constants, lerobot_v2, numbers_of, real_data, run, summary, write_hdf5

import data
import train_ctrlworld
from parts.ctrlworld.reader import Reader
from train_ctrlworld import WorldModel


@pytest.mark.parametrize("stride", [1, 3])
def test_a_frame_gets_exactly_the_actions_that_led_to_it(tmp_path, cached, stride):
    train = data.split([cached(lerobot_v2(tmp_path / "d", episodes=4, length=60, width=1), frame_stride=stride)], 3)[0]
    args = train_ctrlworld.parse_args([constants(max_skip=2, history_gap=4), "--num_history=2", "--num_frames=3"])
    embodiments = {"dataset 0, 1 actions": {"id": 0, "low": [-256], "high": [256]}}
    reader = Reader(args, {"views": 1, "action_count": stride, "action_dim": 1}, embodiments, len)
    rng = np.random.default_rng(0)
    skips = set()
    for _ in range(60):
        window = train.draw(rng)
        sample = train_ctrlworld.read_window(reader, window, rng)
        shown = numbers_of(sample["latents"][0, :, 0])
        skip = sample["skip"]
        assert {number // 60 for number in shown} == {window.fact("item")}
        for frame in (3, 4):  # row n is the action that leads from frame n
            expected = [*range(shown[frame - 1], shown[frame]), *[0] * ((2 - skip) * stride)]
            assert (sample["actions"][0, frame, :, 0] * 256).round().tolist() == expected
        skips.add(skip)
    assert sample.keys() == train_ctrlworld.PER_WINDOW.keys() | train_ctrlworld.PER_CHUNK.keys()
    assert skips == {1, 2}


def test_the_kept_first_frame_is_a_clean_earlier_one_of_the_same_episode(tmp_path, cached):
    train = data.split([cached(lerobot_v2(tmp_path / "d", episodes=4, length=60, width=1), frame_stride=1)], 5)[0]
    embodiments = {"dataset 0, 1 actions": {"id": 0, "low": [-256], "high": [256]}}
    args = train_ctrlworld.parse_args(["--backbone=dit", "--train_chunks=2"])
    reader = Reader(args, {"views": 1, "action_count": 1, "action_dim": 1}, embodiments, len)
    rng = np.random.default_rng(0)
    firsts = []
    for _ in range(200):
        window = train.draw(rng)
        sample = train_ctrlworld.read_window(reader, window, rng)
        first, _, current, *_ = numbers_of(sample["latents"][0, :, 0])
        assert 60 * window.fact("item") <= first <= current
        assert numbers_of(sample["latents"][1, :, 0])[0] == first
        assert (sample["context_sigmas"] == 0).tolist() == [[True, False, False]] * 2
        firsts.append(first % 60)
    assert 0.4 < firsts.count(0) / 200 < 0.6
    assert len(set(firsts)) > 20


def test_a_start_is_trained_with_the_past_actions_that_a_rollout_gives_it(tmp_path, cached):
    train = data.split([cached(lerobot_v2(tmp_path / "d", episodes=4, length=60, width=1), frame_stride=1)], 2)[0]
    words = ["--backbone=mlp", "--past_actions", "--num_history=0", "--train_chunks=4", "--unroll=2"]
    embodiments = {"dataset 0, 1 actions": {"id": 0, "low": [-256], "high": [256]}}
    reader = Reader(
        train_ctrlworld.parse_args(words), {"views": 1, "action_count": 1, "action_dim": 1}, embodiments, len
    )
    rng = np.random.default_rng(0)
    actions = train_ctrlworld.read_window(reader, train.draw(rng), rng)["actions"][:, :, 0, 0]
    assert (np.diff(actions)[:, 0] * 256).round().tolist() == [0, 1, 0, 1]


def test_it_learns_a_world_in_which_an_off_by_one_would_show(train, tmp_path):
    actions = np.random.default_rng(0).choice([-1.0, 1.0], (400, 1))  # each sets the next frame's brightness
    pixels = np.broadcast_to((128 + 100 * np.roll(actions, 1))[..., None, None], (400, 32, 32, 3))
    write_hdf5(tmp_path / "lamp.h5", pixels, actions, [40] * 10)
    common = ["--data", tmp_path / "lamp.h5", "--frame_stride=1", "--eval_batches=8"]
    train("tokenizer", tmp_path / "t", *common, "--max_steps=80")
    train("ctrlworld", tmp_path / "w", *common, "--max_steps=120", "--vae", tmp_path / "t/best.pt")
    scores = summary(tmp_path / "w")["eval"]
    assert scores["psnr"] > max(scores["psnr_copy"], scores["psnr_shuffled_actions"]) + 10
    world = WorldModel.load(tmp_path / "w/best.pt")
    world.reset(np.full((1, 1, 48, 48, 3), 28, np.uint8))
    brightness = world.step([[[1.0], [-1], [-1], [1], [1], [-1]]]).float().mean((0, 2, 3, 4, 5))
    assert (brightness > 128).tolist() == [True, False, False, True, True, False]


def test_many_short_steps_give_the_frames_of_one_long_one(world_model):
    world = WorldModel.load(world_model / "best.pt")
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(2, 2, 3, 32, 32), dtype=np.uint8)
    actions = rng.uniform(-1, 1, (2, 18, 2))
    world.reset(frames, ["left", "right"])
    whole = world.step(actions)
    world.reset(frames, ["left", "right"])
    parts = torch.cat([world.step(part) for part in np.split(actions, [2, 8, 10], 1)], 1)
    assert whole.shape == (2, 9, 2, 3, 32, 32)
    assert (whole.int() - parts.int()).abs().max() <= 1
    with pytest.raises(Exception, match=r"step takes finite actions \(2, n × 2, 2\)"):
        world.step(actions[:, :3])


def test_the_sampler_follows_diffusers_euler_on_karras_sigmas():
    from diffusers import EDMEulerScheduler

    class Toy:
        redraws_current = True
        confine = train_ctrlworld.Denoiser.confine

        def __call__(self, x, sigma, history, current, batch):
            return (x / (1 + sigma**2)).tanh() + batch["keep"]

    args = train_ctrlworld.parse_args(["--sample_steps=7", "--sigma_max=700", "--sigma_min=0.002", "--guidance=2"])
    noise = torch.randn(1, 5, 1, 2, 2, 2)
    toy = Toy()
    ours = train_ctrlworld.sample_chunk(toy, torch.zeros(1, 2, 1, 2, 2, 2), noise, {"views": torch.ones(1, 1)}, args)
    scheduler = EDMEulerScheduler(sigma_min=0.002, sigma_max=700, sigma_data=1.0)
    scheduler.set_timesteps(7)
    scheduler.precondition_outputs = lambda sample, output, sigma: output
    x = 700 * noise
    for time, sigma in zip(scheduler.timesteps, scheduler.sigmas):
        guided = toy(x, sigma, None, None, {"keep": torch.linspace(1, 2, 5).view(-1, 1, 1, 1, 1)})
        x = scheduler.step(guided, time, x).prev_sample
    torch.testing.assert_close(ours, x[:, 1:], atol=1e-3, rtol=0)


def test_a_run_writes_every_score_and_a_video_that_browsers_play(world_model):
    names = "psnr ssim loss psnr_copy psnr_copy_codec psnr_codec psnr_shuffled_actions rollout/psnr rollout/psnr_copy"
    names += " replay/whole replay/block_iou replay/disc_error_px keys/whole keys/block_iou keys/disc_error_px"
    names += " psnr_nearest rollout/psnr_nearest"
    names += " state_mse state_mse_copy success_brier success_brier_mean"
    keys = {key for key in summary(world_model)["eval"] if not key.startswith(("margin/", "horizon/"))}
    assert {*names.split(), "view/top/psnr", "view/follow/psnr"} == keys
    with av.open(str(world_model / "samples/rollout_0000006.mp4")) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.frames) == ("h264", "yuv420p", 9)


def test_datasets_with_other_action_widths_and_views_train_together(train, tmp_path):
    other = lerobot_v2(tmp_path / "arm", width=5)
    train("ctrlworld", tmp_path / "w", "--data", "world:push:6", other, "--eval_batches=40", "--guidance=2")
    assert {"view/top/psnr", "view/cam/psnr"} <= summary(tmp_path / "w")["eval"].keys()
    world = WorldModel.load(tmp_path / "w/best.pt")
    push, arm = world.trained.embodiments.values()
    assert (len(push["low"]), len(arm["low"])) == (2, 5)
    assert max(push["high"]) <= 1
    assert 70 < arm["high"][0] < 80  # the held-out episode, with actions of 80 to 99, is in no statistic
    world.reset(np.zeros((1, 1, 3, 32, 32), np.uint8), embodiment="dataset 1, 5 actions")
    assert world.step(np.zeros((1, 2, 5))).shape == (1, 1, 1, 3, 32, 32)


def test_init_skips_what_the_data_shape_and_refuses_the_rest(train, world_model, tmp_path):
    init = ["--init", world_model / "best.pt"]
    done = train("ctrlworld", tmp_path / "a", *init, "--data", lerobot_v2(tmp_path / "arm", width=5))
    assert "skipped, as the data differ: view_embed, action_embed.weight" in done.text
    train("ctrlworld", tmp_path / "b", *init, "--depth=2", status=2).refused("--depth is 1 there and 2 here")
    train("jepa", tmp_path / "c", *init, status=2).refused("holds a ctrlworld model, and a jepa model is needed")


def test_a_missing_or_changed_codec_is_refused_by_name(train, world_model, tmp_path):
    run("train_ctrlworld.py", cwd=tmp_path, status=2).refused("python train_tokenizer.py --data world:push")
    train("tokenizer", tmp_path / "other", "--seed=1")
    resume = ["--resume", world_model / "latest.pt", "--max_steps=7"]
    train("ctrlworld", tmp_path / "w", *resume, "--vae", tmp_path / "other/best.pt", status=2).refused("the codec was")
    train("ctrlworld", tmp_path / "w", "--height=48", status=2).refused("must be the codec's (32, 32)")
    train("ctrlworld", tmp_path / "w", *resume, "--vae", world_model / "latest.pt")  # which holds its own codec


def test_a_failed_video_is_reported_and_training_goes_on(train, tmp_path):
    done = train("ctrlworld", tmp_path, "--video_every=2", prelude="from support import video; video.write_mp4 = None")
    assert "rollout_0000002.mp4 failed: TypeError" in done.text
    assert summary(tmp_path)["status"] == "done"


def test_every_reference_flag_is_accepted():
    words = """text_cond=true decode_chunk_size=7 init_ckpt_path=a ckpt_path=a bf16=true report_to=wandb
        video_save_local=0
        train_batch_size=3 per_device_batch=3 gradient_accumulation_steps=2 learning_rate=1e-5 max_train_steps=9
        max_grad_norm=2 mixed_precision=bf16 checkpointing_steps=4 save_steps=4 save_total_limit=5 validation_steps=6
        video_steps=7 log_steps=8 output_dir=/o cache_dir=/c dataset_root=/d workers=2 blocks=5 min_lr_ratio=0.5"""
    args = train_ctrlworld.parse_args([f"--{word}" for word in words.split()])
    assert (args.batch_size, args.grad_accum, args.lr, args.max_steps, args.clip, args.keep) == (3, 2, 1e-5, 9, 2, 5)
    assert (args.out, args.data, args.depth, args.precision, args.wandb_project) == (
        "/o",
        ["/d"],
        5,
        "bf16",
        "ctrlworld",
    )


@real_data
@pytest.mark.parametrize("backbone", ["dit", "svd"])
def test_real_svd_latents_train_as_they_are(tmp_path, backbone):
    words = ["--stored_latents", "--smoke", "--max_episodes=0", "--batch_size=1", "--d_model=32", "--n_heads=1"]
    words += ["--num_frames=2"]
    words += (
        ["--depth=1"]
        if backbone == "dit"
        else ["--depth=2", "--sample_steps=1", "--video_num_chunks=1", "--max_steps=1"]
    )
    done = run("train_ctrlworld.py", "--data", SHARED / "droid_ctrlworld", "--backbone", backbone, *words, cwd=tmp_path)
    assert "3 episodes to train on and 4 held out" in done.text
    assert {"latent_mse", "latent_mse_copy", "view/2/latent_mse"} <= summary(tmp_path / "out/ctrlworld-smoke")[
        "eval"
    ].keys()
