"""The play page in Chromium, and its server."""

import http.client
import json
import re
import shutil
import time
import urllib.request
from contextlib import contextmanager

from helpers import NASTY, ROOT, browser_page, fits_a_phone, free_port, lerobot_v2, start_run_sh
from playwright.sync_api import expect


@contextmanager
def serving(folder, port=0, *words):
    """With no run named, as the README has it."""
    server = start_run_sh("play", f"--port={port}", *words, cwd=folder, OUTPUT_DIR=folder)
    try:
        yield int(next(found[1] for line in server.stdout if (found := re.search(r"127.0.0.1:(\d+)", line))))
    finally:
        server.kill()
        server.wait()


def opened(page, port):
    page.goto(f"http://127.0.0.1:{port}/")
    expect(page.locator("#status")).to_have_text("At the start")
    return page


def picture(page, side="truth"):
    return page.locator(f"#{side} img").first.get_attribute("src")


def true_state(page, name):
    return float(page.locator("#outcomes tr", has_text=name).locator("td").last.inner_text())


def test_the_demo_is_steered_replayed_and_kept_apart_from_another_tab(tmp_path):
    with browser_page(viewport={"width": 1280, "height": 720}) as page, serving(tmp_path) as port:
        opened(page, port)
        expect(page.locator("#about")).to_contain_text("the demo model")
        expect(page.locator("#steering")).to_have_text("You steer the disc")
        expect(page.locator("#model figcaption")).to_have_text(["top", "follow"])
        expect(page.locator("#replay")).to_be_in_viewport(ratio=1)
        first = picture(page)
        x = true_state(page, "disc x")

        other = opened(page.context.new_page(), port)
        with other.expect_response("**/reset"):
            other.select_option("#start", index=3)
        other.close()
        page.keyboard.press("ArrowLeft")  # a tap, shorter than a frame
        expect(page.locator("#clock")).to_have_text("0.2 s")
        assert x - 33 <= true_state(page, "disc x") < x

        box = page.locator("#truth img").first.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 0.1 * box["height"])
        page.mouse.down()
        expect(page.locator("#target")).to_be_visible()
        expect(page.locator("#outcomes tr", has_text="disc x").locator("td").last).to_have_text(re.compile("^25[4-8]$"))
        page.mouse.up()

        page.fill("#instruction", "wave")
        page.click("h1")
        expect(page.locator("#pending")).to_contain_text("Not in use yet")
        expect(page.locator("#status")).to_have_text("Your actions")

        place = page.locator("#replay").bounding_box()
        with page.expect_response("**/step") as response:
            page.click("#replay")
        assert response.value.json()["steps"] == 2  # from the start, though it was steered
        expect(page.locator("#replay")).to_have_text("Pause")
        assert page.locator("#replay").bounding_box() == place
        expect(page.locator("#status")).to_have_text("The recording has ended")
        expect(page.locator("#clock")).to_have_text("8.0 of 8.0 s")
        assert len({first, picture(page), picture(page, "model")}) == 3
        page.click("#replay")
        expect(page.locator("#replay")).to_have_text("Pause")
        page.click("#reset")
        expect(page.locator("#status")).to_have_text("At the start")
        assert picture(page) == first and page.input_value("#instruction") == "wave"

        assert fits_a_phone(page)
        with page.expect_request(lambda request: (request.post_data_json.get("action") or [0])[0] == 1):
            page.hover("#pad", position={"x": 112, "y": 60})
            page.mouse.down()


def test_a_robot_has_named_sliders_and_a_restarted_server_is_noticed(train, tmp_path):
    root = lerobot_v2(tmp_path / NASTY, episodes=15, length=12, width=3)
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": NASTY}))
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["action"]["names"] = ["shoulder", "elbow", NASTY]
    (root / "meta/info.json").write_text(json.dumps(info))
    train("ctrlworld", tmp_path / "w", "--data", root)
    port = free_port()
    with browser_page(viewport={"width": 1280, "height": 720}, color_scheme="dark") as page:
        with serving(tmp_path / "w", port):
            opened(page, port)
            expect(page.locator("#about")).to_have_text(f"best.pt, step 6, on {NASTY}")
            expect(page.locator("#sliders b")).to_have_text(["shoulder", "elbow", NASTY])
            expect(page.locator("#sliders input").last).to_be_in_viewport()
            assert page.input_value("#instruction") == NASTY
            page.click("#replay")
            expect(page.locator("#status")).to_have_text("The recording has ended")
            expect(page.locator("#sign")).to_be_hidden()
            with page.expect_request(lambda request: len(request.post_data_json.get("action") or ()) == 3):
                page.locator("#sliders input").first.press("ArrowLeft")
            expect(page.locator("#sign")).to_contain_text("No longer the truth: you chose other actions")
            page.locator("#sliders input").first.press("Home")
            page.locator("#sliders input").last.press("End")
            assert fits_a_phone(page)
            page.set_viewport_size({"width": 1280, "height": 720})
            page.click("#run")
            page.locator("#sliders button").last.click()
            with page.expect_request(lambda request: (request.post_data_json.get("override") or [0])[:2] == [None] * 2):
                page.click("#replay")
            page.locator("#sliders button").last.click()
            page.click("#reset")
            expect(page.locator("#status")).to_have_text("At the start")
            page.fill("#instruction", "wave")
            with page.expect_request(lambda request: request.post_data_json == {"start": 0, "instruction": "wave"}):
                page.press("#instruction", "Enter")
            expect(page.locator("#sign")).to_be_visible()
            expect(page.locator("#sign")).to_contain_text("another instruction")
        with serving(tmp_path / "w", port):
            page.click("#run")
            expect(page.locator("#error")).to_contain_text("the server was restarted")
            assert fits_a_phone(page)
            page.mouse.wheel(0, 2000)
            expect(page.locator("#error")).to_be_in_viewport(ratio=1)
            page.click("#again")
            expect(page.locator("#status")).to_have_text("At the start")
            assert page.input_value("#instruction") == "wave"
            first = page.locator("#sliders output").first.inner_text()
            page.locator("#sliders input").first.press("End")
            page.click("#home")
            expect(page.locator("#sliders output").first).to_have_text(first)
            page.click("#reset")
            expect(page.locator("#status")).to_have_text("At the start")
        page.click("#run")
        expect(page.locator("#error")).to_contain_text("The server has gone")
        with serving(tmp_path / "w", port):
            with page.expect_response("**/reset") as response:
                page.select_option("#start", index=1)
            assert response.value.request.post_data_json == {"start": 1}
            page.fill("#instruction", "wave")
            with page.expect_response("**/reset"):
                page.press("#instruction", "Enter")
        with serving(tmp_path, port):  # the demo
            page.click("#reset")
            expect(page.locator("#about")).to_contain_text("the demo model")
            expect(page.locator("#instruction")).to_have_value(re.compile("^push the block"))
            expect(page.locator("#notice")).to_contain_text("another model: the demo model")
            page.click("#reset")
            expect(page.locator("#notice")).to_be_hidden()
        with serving(tmp_path / "w", port):
            page.reload()
            expect(page.locator("#notice")).to_contain_text("another model: best.pt")
            expect(page.locator("#status")).to_have_text("At the start")
            expect(page.locator("#error")).to_be_hidden()


def test_among_many_sliders_the_hands_are_found_and_stay_held_at_a_new_start(train, tmp_path):
    root = lerobot_v2(tmp_path / "arm", episodes=15, length=12, width=26)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["action"]["names"] = [f"{part}{joint}" for part in ("Arm", "Hand") for joint in range(13)]
    (root / "meta/info.json").write_text(json.dumps(info))
    train("ctrlworld", tmp_path / "w", "--data", root)
    port = free_port()
    with browser_page(viewport={"width": 1280, "height": 720}) as page, serving(tmp_path / "w", port):
        opened(page, port)
        expect(page.locator("#start")).to_be_in_viewport()
        page.fill("#find", "hand")
        expect(page.locator("#sliders input:visible")).to_have_count(13)
        expect(page.locator("#sliders input").last).to_be_in_viewport()
        page.locator("#sliders button").last.click()
        page.locator("#sliders input").last.press("End")
        held = page.locator("#sliders output").last.inner_text()
        with page.expect_response("**/reset"):
            page.select_option("#start", index=1)
        with page.expect_request(lambda request: (request.post_data_json.get("override") or [None])[-1] is not None):
            page.click("#replay")
        expect(page.locator("#sliders output").last).to_have_text(held)
        expect(page.locator("#sliders input:visible")).to_have_count(13)
        assert page.locator("#zero").evaluate(
            "zero => { zero.disabled = true; return getComputedStyle(zero).opacity < 0.5 }"
        )
        assert fits_a_phone(page)


def test_a_choice_outlasts_a_slow_link_and_a_reload_and_a_hung_server_is_noticed(tmp_path):
    with browser_page() as page, serving(tmp_path) as port:
        page.route("http://localhost:1/", lambda route: route.fulfill(content_type="text/html", body=link))
        link = f'<a href="http://127.0.0.1:{port}/">play</a>'
        page.goto("http://localhost:1/")
        page.click("a")
        expect(page.locator("#status")).to_have_text("At the start")
        expect(page.locator(".goal")).to_have_count(2)

        delayed = []
        page.route("**/reset", lambda route: delayed.append(route), times=1)
        with page.expect_request("**/reset"):
            page.select_option("#start", index=5)
        page.click("#reset")
        expect(page.locator("#waiting")).to_be_in_viewport()
        with page.expect_request("**/reset") as request:
            delayed[0].continue_()
        assert request.value.post_data_json == {"start": 5}
        expect(page.locator("#waiting")).to_be_hidden()
        page.reload()
        expect(page.locator("#start")).to_have_value("5")

        times = []
        page.on("request", lambda request: times.append(time.monotonic()))
        page.click("#replay")
        expect(page.locator("#clock")).to_have_text(re.compile(r"^[2-8]\.\d of"))
        assert times[-1] - times[0] > 0.16 * (len(times) - 1)  # a frame lasts 0.2 s

        page.add_init_script("const after = AbortSignal.timeout; AbortSignal.timeout = ms => after(ms / 5)")
        page.reload()
        expect(page.locator("#status")).to_have_text("At the start")
        page.route("**/step", lambda route: None)
        page.click("#replay")
        expect(page.locator("#error")).to_contain_text("does not answer")


def test_a_finger_that_scrolls_moves_no_slider(train, tmp_path):
    train("ctrlworld", tmp_path / "w", "--data", lerobot_v2(tmp_path / "data", length=12, width=14))
    phone = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    with browser_page(**phone) as page, serving(tmp_path / "w") as port:
        opened(page, port)
        slider = page.locator("#sliders input").nth(1)
        before = slider.input_value()
        box = slider.bounding_box()
        x, y = box["x"] + 0.3 * box["width"], box["y"] + box["height"] / 2
        session = page.context.new_cdp_session(page)
        for kind, rise in [("touchStart", 0), *(("touchMove", rise) for rise in range(10, 100, 10))]:
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert page.evaluate("scrollY") > 0 and slider.input_value() == before
        expect(page.locator("#status")).to_have_text("At the start")
        slider.tap(position={"x": 20, "y": 8})
        expect(page.locator("#status")).to_have_text("Your actions")


def test_discrete_actions_have_keys_and_the_reward_stands_beside_the_true_one(train, tmp_path):
    shutil.copy(ROOT / "tests/dot_envs.py", tmp_path)
    train("ctrlworld", tmp_path / "ctrlworld", "--data=gym:dot_envs:Keys-v0:6", "--frame_stride=1", cwd=tmp_path)
    with browser_page() as page, serving(tmp_path, 0, "--data=gym:dot_envs:Keys-v0:6") as port:
        opened(page, port)
        expect(page.locator("#choices kbd")).to_have_text(["1", "2", "3", "4"])
        x = true_state(page, "observation[0]")
        with page.expect_request(lambda request: request.post_data_json == {"action": [-1]}):
            page.keyboard.press("1")
        expect(page.locator("#status")).to_have_text("Your actions")
        assert true_state(page, "reward") == true_state(page, "observation[0]") == x + 3


def test_the_server_keeps_its_released_routes_and_refuses_other_sites_and_malformed_requests(world_model):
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
        assert (status(None, "/../run.sh", "GET"), status(X_Game="unknown"), status()) == (404, 410, 200)

        def post(path, **body):
            address = f"http://127.0.0.1:{port}{path}"
            request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
            return json.load(urllib.request.urlopen(request))

        released = {"starts", "instruction", "world", "low", "high", "action", "model", "truth"}
        assert post("/reset", start=0).keys() >= released
        answer = post("/step", action=None)
        assert answer["steps"] == 2 and answer["model"].startswith("data:image/png")
