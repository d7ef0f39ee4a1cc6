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

import numpy as np
import pytest
import torch

from cudarun.checkpoint import open_checkpoint
from cudarun.text import load_tokenizer
from tests.checkpoint.helpers import edit_config, edit_tensors, save_gguf
from tests.checkpoint.published import OTHER_SHARD, TEXT_SHARD, save_published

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


LOAD = """
import sys
import cudarun
try:
    cudarun.load(sys.argv[1], device="cpu").close()
    print("loaded")
except cudarun.CheckpointError as error:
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
        elif self.server.serves_ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = files[name][first : last + 1]
            self.server.range_bytes += len(data)
            self.reply(206, data, span=f"bytes {first}-{first + len(data) - 1}/{len(files[name])}")
        else:
            self.server.fetched.add(name)
            time.sleep(self.server.delay if name.endswith(".safetensors") else 0)
            self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", span=""):
        self.send_response(status)
        if span:
            self.send_header("Content-Range", span)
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
        self.serves_ranges, self.range_bytes = True, 0
        self.named_commit = self.held_commit = COMMIT
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def open(self, *names, script=OPEN_EACH):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.cache)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        command, root = [sys.executable, "-c", script, *names], Path(__file__).parents[2]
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


def test_a_shard_that_has_none_of_the_text_model_is_not_fetched(hub, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    save_published(tmp_path, "qwen3_5_moe")
    assert hub.open("owner/model")[0] == ["qwen3_5_moe"]
    assert hub.fetched & {TEXT_SHARD, OTHER_SHARD} == {TEXT_SHARD}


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


def keep_only_ggufs(folder, model, *names):
    file = save_gguf(folder, model)
    for name in names:
        (folder / name).write_bytes(file.read_bytes())
    for other in folder.iterdir():
        if other.name not in names:
            other.unlink()


def test_a_quantisation_or_a_link_names_one_gguf_and_then_loads_offline(hub, tmp_path, llama):
    keep_only_ggufs(tmp_path, llama, "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf")
    names = ["owner/model:q4_k_m", "https://huggingface.co/owner/model/blob/main/m-Q8_0.gguf"]
    assert hub.open(*names)[0] == ["llama", "llama"]
    assert hub.fetched == {"m-Q4_K_M.gguf", "m-Q8_0.gguf"}
    hub.stop()
    *families, uncached = hub.open(*names, "owner/model:Q4_K_S")[0]
    assert families == ["llama", "llama"]
    assert "owner/model is not a local path, is not cached" in uncached


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_of_only_ggufs_lists_them(hub, tmp_path, llama, has_config):
    keep_only_ggufs(tmp_path, llama, "m-Q4_K_M.gguf", "m-Q8_0.gguf")
    if has_config:
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    bare, absent, mistyped = hub.open("owner/model", "owner/model:Q5_0", "owner/mistyped:Q8_0")[0]
    choices = "name one as owner/model/FILE: m-Q4_K_M.gguf, m-Q8_0.gguf"
    assert bare == f"owner/model has its weights only as GGUF files; {choices}"
    assert absent == f"owner/model has no Q5_0 file; {choices}"
    assert "owner/mistyped is neither a local path nor a model" in mistyped
    assert hub.fetched == set()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"settings": {"llama.attention.causal": False}}, "owner/model/model.gguf: llama.attention.causal"),
        ({"settings": {"tokenizer.ggml.model": "bert"}}, "tokenizer.ggml.model is 'bert'"),
        ({"settings": {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}}, "pre is 'new'"),
        ({"tensors": {"extra.weight": np.ones(1 << 21, np.float32)}}, "extra.weight has no place"),
    ],
)
def test_an_unsupported_gguf_is_refused_from_its_header(hub, tmp_path, llama, changes, cause):
    save_gguf(tmp_path, llama, **changes)
    assert cause in hub.open("owner/model/model.gguf", script=LOAD)[0][0]
    assert hub.fetched == set()
    assert hub.range_bytes <= 1 << 20


def test_a_long_header_and_the_rope_divisors_behind_it_pass_the_early_check(hub, tmp_path, llama):
    divisors = {"rope_freqs.weight": np.ones(16, np.float32)}
    save_gguf(tmp_path, llama, settings={"general.description": "a" * (3 << 20)}, tensors=divisors)
    assert hub.open("owner/model/model.gguf", script=LOAD)[0] == ["loaded"]
    assert hub.range_bytes > 3 << 20
    hub.range_bytes = 0
    assert hub.open("owner/model/model.gguf")[0] == ["llama"]
    assert hub.range_bytes == 0


def test_unsupported_safetensors_are_refused_from_their_header(hub, tmp_path):
    edit_tensors(tmp_path, {"model.norm.weight": torch.ones(64, dtype=torch.int8)})
    (message,), _ = hub.open("owner/model")
    assert message.startswith("owner/model/model.safetensors: the tensor model.norm.weight has type I8")
    assert "model.safetensors" not in hub.fetched


def test_a_damaged_tokenizer_is_refused_before_the_weights_are_fetched(hub, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "the tokenizer is damaged" in hub.open("owner/model", script=LOAD)[0][0]
    assert "model.safetensors" not in hub.fetched


def test_a_mirror_that_ignores_ranges_still_serves_models(hub, tmp_path, llama):
    save_gguf(tmp_path, llama)
    hub.serves_ranges = False
    assert hub.open("owner/model", "owner/model/model.gguf")[0] == ["llama", "llama"]


def test_an_adapter_on_the_hub_gets_its_notice_once(hub, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    families, notices = hub.open("owner/model")
    assert (families, notices.count("the adapter is not applied")) == (["llama"], 1)


@pytest.mark.hub
def test_real_model_opens_from_the_hub():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert checkpoint.matrix("embedding").shape == (49152, 576)
    assert (checkpoint.folder / "tokenizer.json").exists()
