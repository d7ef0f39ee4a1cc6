"""The real Hub client, in a process of its own, against a stand-in Hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from cudarun.checkpoint import open_checkpoint
from cudarun.text import load_tokenizer
from tests.checkpoint.helpers import edit_config, save_gguf

COMMIT, NEWER_COMMIT = "c" * 40, "d" * 40
OPEN_EACH = """
import sys
from cudarun import CheckpointError
from cudarun.checkpoint import open_checkpoint
for argument in sys.argv[1:]:
    name, _, revision = argument.partition("@")
    try:
        print(open_checkpoint(name, revision=revision or None).config.family)
    except CheckpointError as error:
        print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.match(
            r"(?:/api/models)?/owner/([^/?]+)(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?", self.path
        )
        repo, action, revision, name = match.groups() if match else [None] * 4
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if repo not in ("model", "gated"):
            self.reply(404, error="RepoNotFound")
        elif (revision == NEWER_COMMIT and action != "resolve") or (name and name not in files):
            self.reply(404)
        elif revision not in (None, "main", COMMIT, NEWER_COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif action == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": COMMIT} for key, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif action != "resolve":
            siblings = [{"rfilename": key} for key in files]
            about = {"id": f"owner/{repo}", "sha": self.server.named_commit, "siblings": siblings}
            self.reply(200, json.dumps(about).encode())
        elif repo == "gated":
            self.reply(403, error="GatedRepo")
        else:
            self.server.fetched.add(name)
            time.sleep(self.server.delay if name.endswith(".safetensors") else 0)
            self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", self.server.held_commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Serves a folder as owner/model."""

    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.cache, self.fetched, self.delay = folder, cache, set(), 0
        self.named_commit = self.held_commit = COMMIT
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def open(self, *names):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.cache)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        command, root = [sys.executable, "-c", OPEN_EACH, *names], Path(__file__).parents[2]
        result = subprocess.run(
            command, env=environment, cwd=root, capture_output=True, text=True, check=True
        )
        return result.stdout.splitlines(), result.stderr

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, tmp_path_factory, llama):
    server = Hub(tmp_path, tmp_path_factory.mktemp("cache"))
    yield server
    server.stop()


def test_only_needed_files_are_fetched_and_then_load_offline(hub, tmp_path, llama):
    save_gguf(tmp_path, llama, split_max_tensors=12)
    (tmp_path / "model.safetensors").unlink()
    llama.save_pretrained(tmp_path, max_shard_size="150KB")
    needed = {file.name for file in tmp_path.iterdir()}
    for stray in ("consolidated.safetensors", "pytorch_model.bin", "other.gguf"):
        (tmp_path / stray).write_text("unused")
    names = ["owner/model", "owner/model/model-00001-of-00002.gguf"]
    hub.delay = 0.3
    families, progress = hub.open(*names)
    assert (families, hub.fetched) == (["llama", "llama"], needed)
    assert "100%" in progress
    hub.stop()
    (*families, uncached), progress = hub.open(*names, "owner/other")
    assert (families, progress) == (["llama", "llama"], "")
    assert "owner/other is not a local path, is not cached, and could not be downloaded" in uncached


def test_a_mirror_that_names_a_newer_commit_gives_the_one_that_it_holds(hub, tmp_path, llama):
    save_gguf(tmp_path, llama, split_max_tensors=12)
    hub.named_commit = NEWER_COMMIT
    names = ["owner/model", "owner/model/model-00001-of-00002.gguf"]
    assert hub.open(*names)[0] == ["llama", "llama"]
    assert hub.fetched == {file.name for file in tmp_path.iterdir()}
    pinned, absent = hub.open(f"owner/model@{NEWER_COMMIT}", "owner/model/absent.gguf")[0]
    assert "could not be downloaded" in pinned
    assert absent.startswith("owner/model has no file absent.gguf")
    hub.stop()
    assert hub.open(*names)[0] == ["llama", "llama"]


def test_a_commit_that_a_mirror_cannot_list_leaves_the_cached_one_in_use(hub):
    hub.open("owner/model")
    hub.named_commit = hub.held_commit = NEWER_COMMIT
    assert hub.open("owner/model")[0] == ["llama"]
    assert [folder.name for folder in hub.cache.glob("hub/*/snapshots/*")] == [COMMIT]
    assert [ref.read_text() for ref in hub.cache.glob("hub/*/refs/main")] == [COMMIT]


def test_a_tokenizer_in_another_format_is_fetched_for_its_notice_only_if_there_is_no_other(hub, tmp_path):
    (tmp_path / "tokenizer.model").write_text("pieces")
    (tmp_path / "tokenizer.json").write_text("{}")
    hub.open("owner/model")
    assert "tokenizer.model" not in hub.fetched
    (tmp_path / "tokenizer.json").unlink()
    hub.cache /= "fresh"
    hub.open("owner/model")
    (folder,) = hub.cache.glob(f"hub/*/snapshots/{COMMIT}")
    with pytest.warns(UserWarning, match="has tokenizer.model but no tokenizer.json"):
        assert load_tokenizer(open_checkpoint(folder)) is None


def test_hub_errors_name_the_model_and_the_cause(hub, tmp_path):
    edit_config(tmp_path, model_type="gemma")
    causes = {
        "owner/mistyped": "owner/mistyped is neither a local path nor a model",
        "owner/gated": "owner/gated is gated",
        "owner/model@v9": "owner/model has no revision 'v9'",
        "owner/model/absent.gguf": "owner/model has no file absent.gguf",
        "owner/model": "model_type is 'gemma'",
    }
    for message, cause in zip(hub.open(*causes)[0], causes.values(), strict=True):
        assert cause in message
    assert "model.safetensors" not in hub.fetched


@pytest.mark.hub
def test_real_model_opens_from_the_hub():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert checkpoint.matrix("embedding").shape == (49152, 576)
    assert (checkpoint.folder / "tokenizer.json").exists()
