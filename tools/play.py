"""Steer a world model in the browser, with the truth beside it.

bash run.sh play [RUN]        from another machine: ssh -L 8765:127.0.0.1:8765 HOST
"""

import base64
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sources import World, discrete
from support import flags, video
from support.cluster import variable
from support.errors import InputError, require, run_main
from support.files import parse_json
from tools.starts import Start, add_model_flags, checkpoints_in, open_run
from train_ctrlworld import WorldModel

MAX_BODY = 1 << 16
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src data:; connect-src 'self'; style-src 'unsafe-inline'; "
        "script-src 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def as_png(views: np.ndarray) -> str:
    file = io.BytesIO()
    [picture] = video.side_by_side(np.moveaxis(views, 1, -1)[None])
    Image.fromarray(picture).save(file, "png", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Game:
    """One player's model, and what really happens under the same actions: a world's next state, or the recording."""

    def __init__(self, model: WorldModel, starts: list[Start]) -> None:
        self.model = model
        self.starts = starts
        self.lock = threading.Lock()
        self.reset({"start": 0})

    def reset(self, request: dict[str, Any]) -> dict[str, Any]:
        index = request.get("start")
        require(type(index) is int and 0 <= index < len(self.starts), f"start must be 0 to {len(self.starts) - 1}")
        start = self.starts[request["start"]]
        instruction = request.get("instruction", start.instruction)
        require(isinstance(instruction, str), "instruction must be text")
        start.reset(self.model, instruction)
        self.start = start
        self.steps = 0
        window = start.window
        self.world = window.cache.source if isinstance(window.cache.source, World) else None
        if self.world:
            self.simulate = self.world.simulator(np.array(window.cache.state(window.episode)[window.start]))
        ranges = self.model.embodiments[start.embodiment]
        return {
            "starts": [other.name for other in self.starts],
            "instruction": instruction,
            "world": bool(self.world),
            "low": ranges["low"],
            "high": ranges["high"],
            "action": start.actions()[0].tolist(),
            "model": as_png(start.frames(0)),
            "truth": as_png(start.frames(0)),
        }

    def step(self, request: dict[str, Any]) -> dict[str, Any]:
        """`action` is held for one frame. If it is null, the recorded actions are replayed."""
        count = self.model.actions_per_latent
        width = self.model.action_dim
        cache = self.start.window.cache
        require("action" in request, "action is missing")
        action = request["action"]
        if action is None:
            actions = self.start.actions()[self.steps : self.steps + count]
            if len(actions) < count:
                return {"ended": True}
        else:
            numbers = isinstance(action, list) and all(type(x) in (int, float) and abs(x) < 1e30 for x in action)
            require(numbers and len(action) == width, f"action must be {width} finite numbers, or null")
            actions = np.tile(np.array(action, np.float32), (count, 1))
            if choices := self.model.action_choices:  # a slider can stop between two of them
                actions = np.array(choices, np.float32)[discrete.nearest(actions, np.array(choices))]
        frames = self.model.step(actions[None])[0, -1].cpu().numpy()
        self.steps += count
        if self.world:
            states = [self.simulate(one) for one in actions]
            truth = self.world.render(states[-1], cache.size[0], cache.size[1], cache.args.fit)
        else:
            truth = self.start.frames(self.steps // cache.stride)
        return {"model": as_png(frames), "truth": as_png(truth), "action": actions[-1].tolist(), "steps": self.steps}


class Handler(BaseHTTPRequestHandler):
    game: Game
    timeout = 10
    disable_nagle_algorithm = True

    def reply(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(body)), **HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def is_ours(self) -> bool:
        """The host stops DNS rebinding and the origin other sites. Any port will do, because a tunnel may change it."""
        host = self.headers.get("Host", "")
        local = re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host)
        same_site = self.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        if local and same_site and self.headers.get("Origin", f"http://{host}") == f"http://{host}":
            return True
        self.reply(403, b"only this page, opened at 127.0.0.1 or localhost, may use this server")
        return False

    def do_GET(self) -> None:
        if self.is_ours():
            if self.path == "/":
                self.reply(200, Path(__file__).with_suffix(".html").read_bytes(), "text/html; charset=utf-8")
            else:
                self.reply(404, b"there is only /")

    def do_POST(self) -> None:
        if not self.is_ours():
            return
        if self.path not in ("/reset", "/step"):
            return self.reply(404, b"there are only /reset and /step")
        length = self.headers.get("Content-Length", "")
        try:
            require(self.headers.get_content_type() == "application/json", "Content-Type must be application/json")
            is_modest = re.fullmatch(r"[0-9]{1,6}", length) and int(length) <= MAX_BODY
            require(is_modest, f"the body must be 0 to {MAX_BODY} bytes")
            request = parse_json(self.rfile.read(int(length)).decode(errors="replace"), "the body")
            with self.game.lock:
                answer = self.game.reset(request) if self.path == "/reset" else self.game.step(request)
        except InputError as error:
            return self.reply(400, str(error).encode())
        self.reply(200, json.dumps(answer).encode(), "application/json")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each frame would bury the address."""


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh play")
    add_model_flags(parser)
    parser.add_argument("--port", type=flags.integer(0, 65535), default=8765, help="on 127.0.0.1; 0 takes any free one")
    args = parser.parse_args()
    if not (args.run or variable("DATA_ROOT") or checkpoints_in(flags.output_dir())):
        print(f"there is no world model in {flags.output_dir()} yet, so this plays the demo model")
        args.run = "demo"
    _, model, starts = open_run(args.run, args.device, args.script, paths=args.data, cache=args.cache)
    Handler.game = Game(model, starts)
    try:
        server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
    except OSError as error:
        raise InputError(f"cannot listen on port {args.port}: {error.strerror}. Give another --port.") from error
    print(f"open http://127.0.0.1:{server.server_port}/ (Ctrl-C ends it)", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    run_main(main)
