"""Names on the hub, against a stand-in for it on this machine."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny_language_models import TinyModel

COMMIT = "c" * 40
# The hub's client reads its address when it is imported, so it runs in a process of its own.
SCRIPT = """
import json, sys, tensorkiln as tk
outcomes, activities = {}, set()
for name in sys.argv[1:]:
    try:
        model = tk.LanguageModel(name, progress=lambda activity, *_: activities.add(activity))
        outcomes[name] = model.sequence().feed([1, 2]).tolist()
    except tk.Error as error:
        outcomes[name] = str(error)
print(json.dumps([outcomes, list(activities), "huggingface_hub.file_download" in sys.modules]))
"""


class Hub(BaseHTTPRequestHandler):
    """The folders under the server's `root` are its repositories."""

    def do_GET(self):
        found = re.match(r"(/api/models)?/us/([\w-]+)(?:/(\w+)/\w+/?([^?]*))?", self.path)
        if not found:
            return self.answer(404)
        _, name, action, file = found.groups()
        folder = self.server.root / name
        if name == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name == "broken":
            return self.answer(418)
        if not folder.exists():
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if action == "resolve":
            self.server.fetched.add(f"{name}/{file}")
            content = (folder / file).read_bytes()
            tag = hashlib.sha256(content).hexdigest()
            return self.answer(200, {"ETag": tag, "X-Repo-Commit": COMMIT}, content)
        files = [{"type": "file", "path": it, "size": 1, "oid": "0"} for it in os.listdir(folder)]
        facts = files if action == "tree" else {"id": f"us/{name}", "sha": COMMIT}
        return self.answer(200, {}, json.dumps(facts).encode())

    do_HEAD = do_GET

    def answer(self, status, headers=(), content=b""):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.requests = tmp_path, set(), 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def load(hub, *names):
    environment = {name: it for name, it in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
    environment |= {"HF_HOME": str(hub.root / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", SCRIPT, *names]
    return json.loads(subprocess.check_output(command, env=environment, cwd=hub.root))


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path):
    tiny = TinyModel.of(num_hidden_layers=1)
    tiny.save(tmp_path / "sharded", shards=2)
    TinyModel.of(model_type="mamba").save(tmp_path / "foreign")
    for folder in "quants", "old":
        (tmp_path / folder).mkdir()
    tiny.save_gguf(tmp_path / "quants" / "tiny-F32.gguf", split=6)
    for decoy in "sharded/consolidated.safetensors", "quants/tiny-BF32.gguf", "old/model.bin":
        (tmp_path / decoy).touch()
    refusals = {
        "us/quants": "choose one, as in owner/model:NAME, of: tiny-BF32.gguf, tiny-F32-00001",
        "us/sharded:F32": "it has no GGUF file",
        "us/foreign": "its architecture is 'mamba'",
        "us/old": "it has neither model.safetensors",
        "us/typo": "there is no such file or folder, nor a public model on the hub",
        "us/gated": "the model is gated",
        "us/broken": "it is no file or folder, and the hub cannot give it",
    }
    names = "us/sharded", "hf://us/quants:f32"

    outcomes, activities, _ = load(hub, *names, *refusals)
    for name, message in refusals.items():
        assert outcomes[name].startswith(f"{name}: {message}")
    for name in names:
        assert outcomes[name] == pytest.approx(tiny.logits([1, 2])[-1], abs=1e-4)
    assert "downloading model-00002-of-00002.safetensors" in activities
    assert hub.fetched == {
        *("sharded/config.json", "sharded/model.safetensors.index.json", "foreign/config.json"),
        *(f"sharded/model-0000{n}-of-00002.safetensors" for n in (1, 2)),
        *(f"quants/tiny-F32-0000{n}-of-00002.gguf" for n in (1, 2)),
    }

    hub.requests = 0
    assert load(hub, *names) == [{name: outcomes[name] for name in names}, [], False]
    assert hub.requests == 0

    next(tmp_path.glob("home/hub/*sharded/snapshots/*/model-00002*")).unlink()
    assert load(hub, names[0])[0] == {names[0]: outcomes[names[0]]}
