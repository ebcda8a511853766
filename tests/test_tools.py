"""Play, policy, report, the wheel and the benchmarks, used as a user would."""

import http.client
import json
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import av
import pytest
from helpers import ROOT, lerobot_v2, run, run_sh, start_run_sh, summary

NASTY = "<img src=x onerror=alert(1)>'s"


@contextmanager
def serving(folder):
    """With no run named, as the README has it."""
    server = start_run_sh("play", "--port=0", cwd=folder, OUTPUT_DIR=folder)
    try:
        yield int(next(found[1] for line in server.stdout if (found := re.search(r"127.0.0.1:(\d+)", line))))
    finally:
        server.kill()


@contextmanager
def browser_page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        yield page
        assert not errors


def until_steps(page, condition):
    from playwright.sync_api import expect

    expect(page.locator("#steps")).to_have_text(re.compile(condition), timeout=30_000)


def test_before_any_training_the_arrow_keys_and_the_pointer_steer_the_demo_in_a_real_browser(tmp_path):
    with browser_page() as page, serving(tmp_path) as port:
        page.goto(f"http://localhost:{port}/")
        page.wait_for_selector("#truth[src]")
        first = page.get_attribute("#truth", "src")
        with page.expect_request("**/step") as request:
            page.keyboard.down("ArrowLeft")
        assert request.value.post_data_json == {"action": [-1, 0]}
        until_steps(page, r"^\d\d")
        page.keyboard.up("ArrowLeft")
        assert len({first, page.get_attribute("#truth", "src"), page.get_attribute("#model", "src")}) == 3
        page.click("#reset")
        until_steps(page, "^0$")
        assert page.get_attribute("#truth", "src") == first
        page.hover("#model", position={"x": 50, "y": 50})
        page.mouse.down()
        with page.expect_request(lambda request: request.post_data_json == {"action": [0, 1]}):
            page.hover("#model", position={"x": 50, "y": 150})


def test_a_robots_actions_are_replayed_or_set_by_sliders(train, tmp_path):
    root = lerobot_v2(tmp_path / NASTY, episodes=15, length=12, width=3)
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": NASTY}))
    train("ctrlworld", tmp_path / "w", "--data", root)
    with browser_page() as page, serving(tmp_path / "w") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        page.wait_for_selector("#sliders input")
        assert page.input_value("#instruction") == NASTY
        assert page.locator("#start option").count() == 2
        with page.expect_response("**/reset"):
            page.select_option("#start", index=1)
        page.fill("#instruction", "wave")
        with page.expect_request(lambda request: request.post_data_json == {"start": 1, "instruction": "wave"}):
            page.press("#instruction", "Enter")
        page.click("#replay")
        until_steps(page, "^10$")
        with page.expect_request(lambda request: len(request.post_data_json.get("action") or ()) == 3):
            page.locator("#sliders input").first.press("ArrowLeft")


def test_the_server_refuses_other_sites_and_malformed_requests(world_model):
    with serving(world_model) as port:

        def status(body='{"action": [0, 1]}', path="/step", method="POST", **headers):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
            connection.request(method, path, body, headers)
            return connection.getresponse().status

        assert status(Host="localhost:9000", Origin="http://localhost:9000") == 200  # through a tunnel
        others = [{"Origin": "http://other.example"}, {"Origin": "null"}, {"Host": "other.example"}]
        assert {status(**headers) for headers in [*others, {"Sec_Fetch_Site": "cross-site"}]} == {403}
        bodies = ["", "{", "[]", "{}", '{"action": [1]}', '{"action": [NaN, 0]}', '{"action": ["1", 0]}', "[" * 9999]
        assert {status(body) for body in bodies} == {400}
        assert {status(body, "/reset") for body in ('{"start": 99}', '{"start": 0, "instruction": 1}')} == {400}
        assert status(Content_Type="text/plain") == status(Content_Length="999999999") == 400
        assert (status(None, "/../run.sh", "GET"), status()) == (404, 200)


def test_a_users_policy_runs_inside_the_model(world_model, tmp_path):
    (tmp_path / "p.py").write_text("""
def act(frames, instruction):
    assert frames.shape == (2, 3, 32, 32) and instruction.startswith("push")
    return [[1, 0]] * 3
def wrong(frames, instruction):
    return [1, 2, 3]
""")
    run_sh("policy", "p.py:act", "--frames=5", "--out=videos", cwd=tmp_path, OUTPUT_DIR=world_model.parent)
    with av.open(str(tmp_path / "videos/act_0.mp4")) as file:
        assert file.streams.video[0].frames == 6
    run("tools/policy.py", "p.py:wrong", world_model, cwd=tmp_path, status=2).refused("finite actions (n, 2)")
    run("tools/policy.py", "p.py:act", cwd=tmp_path, status=2).refused("there is no world model")


def test_the_report_compares_runs_and_says_when_a_model_loses(world_model, tmp_path):
    for name, psnr in ((NASTY, 99.0), ("worse", 1.0)):
        shutil.copytree(world_model, tmp_path / name)
        result = summary(world_model)
        result["eval"] |= {"psnr": psnr, "rollout/psnr": psnr, "state_mse": 0.0, "success_brier": -1.0}
        (tmp_path / name / "summary.json").write_text(json.dumps(result | {"command": NASTY}))
    assert "psnr does not beat psnr_copy" in run_sh("report", NASTY, "worse", cwd=tmp_path).text
    page = (tmp_path / "out/report.html").read_text()
    assert NASTY not in page
    assert page.count("It beats every baseline") == page.count("does not beat every baseline") == 1
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:video"}
    assert page.count("<polyline") >= 4
    assert all(str(summary(world_model)[fact]) in page for fact in ("commit", "hardware"))
    run_sh("report", "absent", cwd=tmp_path, status=2).refused("no summary.json")


def test_the_wheel_has_one_top_level_name_and_its_command_works_anywhere(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"flatworld"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([tmp_path / "env/bin/python", "-m", "pip", "install", "--no-deps", "--no-index", wheel], check=True)
    (tmp_path / "data.py").write_text("raise SystemExit('the user has a data.py of their own')")
    for words in (["moe", "--smoke"], ["report"], ["copy", "mine"]):
        subprocess.run([tmp_path / "env/bin/flatworld", *words], cwd=tmp_path, check=True)
    assert summary(tmp_path / "out/moe-smoke")["status"] == "done"
    assert (tmp_path / "out/report.html").exists()
    assert {file.name for file in tmp_path.glob("mine/*.py")} == {file.name for file in ROOT.glob("*.py")}
    assert (tmp_path / "mine/tools/play.html").exists()
    assert (tmp_path / "mine/tools/demo.pt").read_bytes() == (ROOT / "tools/demo.pt").read_bytes()


def test_the_benchmark_saves_the_median_ratio_and_the_range_of_the_rounds(tmp_path):
    """The two sides really run. Their rates are replaced, since real ones cannot be known beforehand."""
    known_rates = """
import json
rates = iter([6.0, 2.0, 4.0, 4.0, 16.0, 2.0])  # ours and the peer's, in turn
loads = json.loads
def replacing(text):
    value = loads(text)
    return next(rates) if isinstance(value, float) and value > 0 else value
json.loads = replacing
"""
    words = ["muon_step", "--rounds=3", "--seconds=0", "--json=r.json"]
    run("tools/bench/__main__.py", *words, prelude=known_rates, cwd=tmp_path)
    result = json.loads((tmp_path / "r.json").read_text())["muon_step"]
    assert (result["low"], result["ratio"], result["high"]) == (1, 3, 8)
    assert (result["ours"], result["peer"]) == (6, 2)


def test_the_memory_estimate_grows_with_the_batch(tmp_path):
    words = ["moe", "--depth=2", "--d_model=64", "--d_expert=64"]
    texts = [run("tools/bench/memory.py", *words, f"--batch_size={size}", cwd=tmp_path).text for size in (500, 1000)]
    half, whole = (float(re.search(r"activations ([\d.]+) GB", text)[1]) for text in texts)
    assert half > 1
    assert whole == pytest.approx(2 * half, rel=0.05)


def test_a_short_soak_ends_with_the_same_bits():
    env = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])}
    assert "are the same" in run("tools/soak.py", "--kills=2", env=env).text
