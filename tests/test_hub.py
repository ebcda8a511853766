"""hf:OWNER/NAME, through the real huggingface_hub, against a local stand-in for the hub and then its cache alone."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from helpers import lerobot_v2, run

COMMIT = "a" * 40


def hub_of(root):
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    listing = [
        {"type": "file", "path": name, "size": len(raw), "oid": hashlib.sha1(raw).hexdigest()}
        for name, raw in files.items()
    ]
    info = {"id": "lab/arm", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            body = files.get(path.removeprefix(f"/datasets/lab/arm/resolve/{COMMIT}/"))
            if path.startswith("/api/datasets/lab/arm"):
                body = json.dumps(listing if "/tree/" in path else info).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *words):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_a_hub_dataset_is_downloaded_once_and_then_works_offline(tmp_path):
    lerobot_v2(tmp_path / "repo/pick")
    with hub_of(tmp_path / "repo") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
        }
        env["HF_HUB_CACHE"] = str(tmp_path / "hf/hub")
        afresh = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if 'huggingface_hub' in name]"
        options = {"prelude": afresh, "cwd": tmp_path}  # it reads those variables when it is imported
        assert '"episodes": 5' in run("data.py", "check", "hf:lab/arm/pick", "--json", env=env, **options).text
        run("data.py", "check", "hf:lab/absent", env=env, status=2, **options).refused("cannot be downloaded")
        hub.shutdown()
    assert (tmp_path / f"hf/hub/datasets--lab--arm/snapshots/{COMMIT}/pick/meta/info.json").is_symlink()
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "lab-arm-frames" in run("data.py", "frames", "hf:lab/arm/pick", env=offline, **options).text
    run("data.py", "check", "hf:../arm", env=offline, status=2, **options).refused("is not hf:OWNER/NAME")
