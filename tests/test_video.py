"""Video as cameras, phones and browsers write it, and numbered images as exporters name them."""

import av
import numpy as np
import pytest
from helpers import SHARED, check, numbered, numbers_of, real_data, write_video
from PIL import Image

from sources.clips import Clip
from sources.formats.sequences import sequences
from sources.frames import fit

pytestmark = pytest.mark.quick


def shown(cache):
    return [numbers_of(cache.frames(episode)[:, 0]) for episode in range(len(cache.lengths))]


def test_each_clip_is_kept_at_about_five_frames_a_second_of_its_own_time(tmp_path, cached):
    frames = [numbered(n) for n in range(120)]
    write_video(tmp_path / "v/a.mp4", frames, rate=120)
    write_video(tmp_path / "v/b.mp4", frames[:10], rate=10)
    write_video(tmp_path / "v/c.webm", frames[:30], "libvpx", times=[round(n * 100 / 3) for n in range(30)])
    slowing = [*range(0, 400, 20), *range(400, 1001, 100)]
    write_video(tmp_path / "v/d.mkv", frames[: len(slowing)], times=slowing)
    cache = cached(tmp_path / "v", frame_stride=0)
    assert shown(cache) == [[0, 24, 48, 72, 96], [0, 2, 4, 6, 8], [0, 6, 12, 18, 24], [0, 10, 20, 22, 24, 26]]
    assert check(tmp_path / "v/c.webm")["fps"] == pytest.approx(30, abs=0.1)
    assert cached(tmp_path / "v", frame_stride=1).lengths.tolist() == [120, 10, 30, 27]


def test_a_tag_that_is_not_utf_8_does_not_keep_a_clip_from_being_read(tmp_path):
    file = tmp_path / "a.mp4"
    write_video(file, [numbered(n) for n in range(3)])
    assert b"VideoHandler" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(list(Clip(file))) == 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_clip_is_turned_and_mirrored_as_its_display_matrix_says(tmp_path, degrees, mirrored):
    """PyAV's own words: it is shown turned counter-clockwise, and then mirrored."""
    stored = np.uint8([[0, 80], [160, 240]]).repeat(16, 0).repeat(32, 1)[..., None].repeat(3, 2)
    write_video(tmp_path / "a.mov", [stored] * 2, rotation=degrees, mirrored=mirrored)
    expected = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    [frame, _] = Clip(tmp_path / "a.mov")
    assert np.abs(fit(frame, *expected.shape[:2]).transpose(1, 2, 0).astype(int) - expected).mean() < 2


@pytest.mark.parametrize("transfer, signals", [(16, [0.58, 0.38]), (18, [0.75, 0.38])], ids=["pq", "hlg"])
def test_hdr_greys_land_where_bt_2408_puts_them(tmp_path, cached, transfer, signals):
    """Its table 1: diffuse white is 58% in PQ and 75% in HLG, and an 18% grey card, of 26 nits, is 38% in both."""
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"qp": "0"})
        stream.width, stream.height, stream.pix_fmt = 128, 128, "yuv420p10le"
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_range, context.color_trc = 9, 9, 1, transfer
        for signal in signals:
            frame = av.VideoFrame(128, 128, "yuv420p10le")
            for plane, value in zip(frame.planes, (64 + 876 * signal, 512, 512)):
                plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    white, grey = cached(tmp_path / "a.mp4").frames(0).mean((1, 2, 3, 4))
    assert white > 245
    assert grey == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert "HDR" in check(tmp_path / "a.mp4")["notes"][0]


@real_data
def test_an_edit_list_gives_the_frames_that_ffmpeg_decodes():
    assert len(Clip(SHARED / "phone/sample_edit_list.mp4")) == 77


def test_a_file_that_is_cut_short_is_skipped_even_if_its_index_is_whole(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    write_video(tmp_path / "a.mp4", list(noise), container_options={"movflags": "faststart"})
    (tmp_path / "a.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:-20_000])
    assert "cut short" in check(tmp_path / "a.mp4")["skipped"][0]


@pytest.mark.parametrize(
    "expected",
    [
        [["f2.png", "f9.jpg", "f10.png"]],
        [["0.5.png", "1.25.png", "1.5.png"]],
        [["v1.9.png", "v1.10.png", "v1.100.png"]],
        [["f_1_1700.png", "f_2_1733.png", "f_10_2000.png"]],
        [["left_0.png", "left_1.png"], ["right_0.png", "right_1.png"]],
        [["ep_0_step_0.png", "ep_0_step_5.png"], ["ep_1_step_0.png", "ep_1_step_5.png"]],
        [["0_0.png", "0_1.png"], ["1_0.png", "1_1.png"]],
        [["f0_cam0.png", "f1_cam0.png", "f2_cam0.png"], ["f0_cam1.png", "f1_cam1.png", "f2_cam1.png"]],
        [["0.jpg", "1.jpg"], ["0.png", "1.png"]],
    ],
)
def test_numbered_images_fall_into_their_sequences_in_the_order_of_time(expected):
    assert sorted(sequences(sorted(name for own in expected for name in own)).values()) == expected


def test_depth_and_masks_are_never_taken_for_colour_and_can_be_asked_for(tmp_path, cached):
    root = tmp_path / "d"
    for t in range(3):
        deep = np.full((32, 32), 900, np.uint16)
        for name, pixels in {
            f"a/{t}.color.png": numbered(t),
            f"a/{t}.depth.png": numbered(99),
            f"b/front_rgb/{t}.png": numbered(t),
            f"b/front_mask/{t}.png": numbered(99),
            f"b/range/{t}.png": deep,
        }.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name)
    write_video(root / "wear_mask/take.mp4", [numbered(t) for t in range(3)])
    write_video(root / "wear_mask/take_depth.mp4", [numbered(99)] * 3)
    assert shown(cached(root)) == [[0, 1, 2]] * 3
    notes = " ".join(check(root)["notes"])
    assert all(name in notes for name in ("a/#.depth", "b/front_mask/", "b/range/", "take_depth.mp4"))
    assert [check(root, cameras=[kind])["episodes"] for kind in ("depth", "mask", "all")] == [3, 1, 7]
