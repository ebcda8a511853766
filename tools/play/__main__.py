"""Steer a world model in the browser, with the truth beside it.

bash run.sh play [RUN]        from another machine: ssh -L 8765:127.0.0.1:8765 HOST
"""

import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from parts.ctrlworld import Simulator
from parts.trials.starts import Start, add_model_flags, open_run
from support import checkpoints, flags
from support.errors import InputError, first_line, require, run_main
from support.folder import last_output_dir
from support.launch.cluster import variable
from support.storage.files import digest, parse_json, to_json
from tools.play.game import Game

PAGES = Path(__file__).parent
SHARED_STYLE = PAGES.with_name("report") / "base.css"
MAX_GAMES = 16
MAX_BODY = 1 << 16
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src data:; connect-src 'self'; style-src 'unsafe-inline'; "
        "script-src 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Gone(InputError):
    """A game that this server does not have."""


class OtherRun(InputError):
    """A request whose starts and instructions are those of another model."""


class Games:
    """Each tab names its own game in the header X-Game. Requests without it share one, which is always there."""

    def __init__(self, model: Simulator, starts: list[Start], file: Path) -> None:
        self.model = model
        self.starts = starts
        self.run = name_of(file)
        choices = [[start.name, start.instruction] for start in starts]
        self.id = digest([str(file.resolve()), file.stat().st_mtime_ns, choices])
        self.lock = threading.Lock()
        self.shared = Game(model, starts)
        self.shared.reset({"start": 0})
        self.named: dict[str, Game] = {}  # the one that was played last comes last

    def answer(self, path: str, name: str | None, request: dict[str, Any]) -> dict[str, Any]:
        with self.lock:
            if path == "/reset":
                game = Game(self.model, self.starts)
                answer = game.reset(request) | {"run": self.run, "run_id": self.id}
            elif name is None or name in self.named:
                game = self.shared if name is None else self.named[name]
                answer = game.step(request)
            else:
                raise Gone(
                    f"This game has ended: the server was restarted, or {MAX_GAMES} other tabs have played since."
                )
            self.keep(name, game)
        return answer

    def keep(self, name: str | None, game: Game) -> None:
        if name is None:
            self.shared = game
            return
        self.named.pop(name, None)
        self.named[name] = game
        if len(self.named) > MAX_GAMES:
            del self.named[next(iter(self.named))]


def page() -> bytes:
    """One document, with its style and its script inside."""
    html = (PAGES / "play.html").read_text(encoding="utf-8")
    for file in (SHARED_STYLE, PAGES / "play.css", PAGES / "play.js"):
        html = html.replace(f"/* {file.name} */", file.read_text(encoding="utf-8"))
    return html.encode()


def name_of(file: Path) -> str:
    if file == checkpoints.DEMO:
        return "the demo model"
    shown = file.relative_to(os.getcwd()) if file.is_relative_to(os.getcwd()) else file
    return f"{shown}, step {checkpoints.load(file, mmap=True).step:,}"


class Handler(BaseHTTPRequestHandler):
    games: Games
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
        follows_a_link = self.command == "GET" and self.headers.get("Sec-Fetch-Dest") == "document"
        same_site = follows_a_link or self.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        if local and same_site and self.headers.get("Origin", f"http://{host}") == f"http://{host}":
            return True
        self.reply(403, b"only this page, opened at 127.0.0.1 or localhost, may use this server")
        return False

    def do_GET(self) -> None:
        if self.is_ours():
            if self.path == "/":
                self.reply(200, page(), "text/html; charset=utf-8")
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
            if self.headers.get("X-Run", self.games.id) != self.games.id:
                raise OtherRun(f"The server was restarted with another model: {self.games.run}.")
            answer = self.games.answer(self.path, self.headers.get("X-Game"), request)
        except InputError as error:
            status = 410 if isinstance(error, Gone) else 409 if isinstance(error, OtherRun) else 400
            return self.reply(status, str(error).encode(errors="replace"))
        except Exception as error:
            self.reply(500, f"The model failed: {first_line(error)}".encode(errors="replace"))
            raise
        self.reply(200, to_json(answer).encode(), "application/json")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each frame would bury the address."""


def main() -> None:
    parser = flags.ArgumentParser(__doc__, "run.sh play")
    add_model_flags(parser)
    parser.add_argument("--port", type=flags.integer(0, 65535), default=8765, help="on 127.0.0.1; 0 takes any free one")
    args = parser.parse_args()
    folder = last_output_dir("ctrlworld")
    if not (args.run or variable("DATA_ROOT") or checkpoints.files_in(folder, "ctrlworld")):
        print(f"there is no world model in {folder} yet, so this plays the demo model")
        args.run = "demo"
    file, model, starts = open_run(
        args.run, args.device, args.script, paths=args.data, cache=args.cache, size=args.size
    )
    Handler.games = Games(model, starts, file)
    try:
        server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
    except OSError as error:
        raise InputError(f"cannot listen on port {args.port}: {error.strerror}. Give another --port.") from error
    print(f"open http://127.0.0.1:{server.server_port}/ (Ctrl-C ends it)", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    run_main(main)
