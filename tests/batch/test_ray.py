"""A real Ray with CPU workers, private to this machine."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import cudarun
from cudarun import RequestError, cli
from cudarun.batch import ray_rows
from cudarun.batch.lines import Line
from cudarun.batch.ray_cluster import connected
from cudarun.serve import RayWorker
from tests.batch.jsonl import read_rows, write_lines
from tests.docs import ROOT
from tests.waiting import wait_until

OPTIONS = {"device": "cpu", "random_weights": True}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def ray():
    pytest.importorskip("ray")
    with connected(None, 2) as ray:
        yield ray


def batch(model, source, target, *flags):
    arguments = [
        source,
        target,
        "-m",
        model,
        "--random-weights",
        "--device",
        "cpu",
        "--max-tokens",
        16,
        *flags,
    ]
    return cli.main(["batch", *map(str, arguments)])


def test_the_worker_checks_its_keywords_and_pickles_after_use(model):
    with pytest.raises(RequestError, match="did you mean 'max_tokens'"):
        RayWorker(model, max_token=1)
    worker = RayWorker(model, max_tokens=3, **OPTIONS)
    with pytest.raises(RequestError, match="needs a column"):
        worker({"question": np.array(["a"])})
    tokens = worker({"prompt": np.array([[1, 2]])})["token_ids"][0]
    assert (
        pickle.loads(pickle.dumps(worker))({"prompt": [[1, 2]]})["token_ids"][0].tolist() == tokens.tolist()
    )


def test_a_column_that_the_first_release_passed_through_is_a_setting_only_on_request(model):
    batch = {"prompt": ["a"], "max_tokens": [9], "choices": [["yes"]], "prediction": [0.5]}
    with pytest.warns(UserWarning, match=r"\['choices', 'prediction'\] are kept as data"):
        plain = RayWorker(model, **OPTIONS)(batch)
    assert (plain["error"][0], len(plain["token_ids"][0]), plain["choices"]) == ("", 9, [["yes"]])
    with pytest.warns(UserWarning, match=r"\['prediction'\]"):
        chosen = RayWorker(model, columns=["choices"], stop_token_ids=[0], **OPTIONS)(batch)
    assert (chosen["error"][0], chosen["text"][0]) == ("", "yes")
    for columns, message in ("choices", "a list of names"), (["choice"], "did you mean 'choices'"):
        with pytest.raises(RequestError, match=message):
            RayWorker(model, columns=columns)


def test_the_private_cluster_is_on_loopback_and_runs_no_usage_reporter(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in ray._private.worker._global_node.all_processes


def test_map_batches_gives_what_generate_does_and_keeps_other_columns(ray, model):
    items = [
        {"key": 0, "prompt": "a", "messages": None, "max_tokens": 2},
        {"key": 1, "prompt": None, "messages": HI, "max_tokens": None},
        {"key": 2, "prompt": "", "messages": None, "max_tokens": None},
    ]
    dataset = ray.data.from_items(items, override_num_blocks=1).map_batches(
        RayWorker,
        fn_constructor_kwargs={"model": model, "max_tokens": 5, **OPTIONS},
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    rows = sorted(dataset.take_all(), key=lambda row: row["key"])
    with cudarun.load(model, **OPTIONS) as llm:
        outs = [*llm.generate("a", max_tokens=2), *llm.chat(HI, max_tokens=5)]
    assert [(list(row["token_ids"]), row["text"], row["error"]) for row in rows[:2]] == [
        (out.token_ids, out.text, "") for out in outs
    ]
    assert "no tokens" in rows[2]["error"]


@pytest.mark.slow
def test_workers_write_the_single_process_output_even_if_one_is_killed(ray, model, tmp_path):
    records = [{"id": i, "prompt": f"p{i}"} for i in range(300)]
    source = write_lines(tmp_path / "in", [{"messages": HI}, "bad", *records])
    single, spread = tmp_path / "single", tmp_path / "spread"
    assert batch(model, source, single) == 2
    with ThreadPoolExecutor() as pool:
        status = pool.submit(batch, model, source, spread, "--workers", 2, "--max-batch", 1)
        wait_until(lambda: status.done() or (spread.exists() and spread.stat().st_size), 120)
        actors = ray._private.state.actors().values()
        alive = [a["Pid"] for a in actors if "ChunkWorker" in a["ActorClassName"] and a["State"] == "ALIVE"]
        os.kill(alive[0], signal.SIGKILL)
        assert spread.read_bytes().count(b"\n") < 250
        assert status.result(120) == 2
    assert read_rows(spread) == read_rows(single)


def test_a_worker_answers_openais_lines_as_a_single_process_does(ray, model, tmp_path):
    relative = os.path.relpath(model)  # a worker gets another path, and must still know this name
    body = {"model": relative, "messages": HI, "max_tokens": 4}
    source = write_lines(
        tmp_path / "in", [{"custom_id": c, "url": "/v1/chat/completions", "body": body} for c in "ab"]
    )
    answers = []
    for name, flags in ("single", []), ("spread", ["--workers", "1"]):
        flags += ["-m", relative, "--random-weights", "--device", "cpu"]
        assert cli.main(["batch", str(source), str(tmp_path / name), *flags]) == 0
        answers.append(
            [(row["id"], row["response"]["body"]["choices"]) for row in read_rows(tmp_path / name)]
        )
    assert answers[0] == answers[1]


@pytest.mark.slow
def test_a_worker_that_always_dies_fails_the_job(ray, model, tmp_path, capsys, monkeypatch):
    class Dying(ray_rows._ChunkWorker):
        def __call__(self, batch):
            os._exit(1)

    monkeypatch.setattr(ray_rows, "_ChunkWorker", Dying)
    monkeypatch.setattr(ray_rows, "_RETRIES", 1)
    source = write_lines(tmp_path / "in", [{"prompt": "a"}])
    assert batch(model, source, tmp_path / "out", "--workers", 1) == 1
    assert "run the same command to resume" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_temporary_folder_is_named(ray, model, tmp_path, capsys, monkeypatch):
    source = write_lines(tmp_path / "in", [{"prompt": "a"}])
    with open("/dev/full", "w+b") as full:
        monkeypatch.setattr(ray_rows.tempfile, "NamedTemporaryFile", lambda **_: full)
        assert batch(model, source, tmp_path / "out", "--workers", 1) == 1
    assert "set TMPDIR" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 3", "each worker needs a CPU and Ray has 2"),
        ("--workers 4096 --device cuda", "each worker needs a GPU"),
        ("--workers 1 --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("--workers 1 --kernel-dir absent", "error: kernel_dir must be a folder"),
        ("--workers 0", "--workers must be"),
        ("--ray-address auto", "needs --workers"),
        ("--workers 1 --max-context 9999", "a worker failed: max_context=9999"),
    ],
)
def test_a_job_that_cannot_run_fails_in_one_line(ray, model, tmp_path, capsys, flags, message):
    assert batch(model, write_lines(tmp_path / "in", [{"prompt": "a"}]), tmp_path / "out", *flags.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_cluster_without_gpus_is_asked_for_them(ray, monkeypatch, device):
    map_batches = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(ray.data.Dataset, "map_batches", map_batches)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2.0})
    rows = ray_rows.rows_from_workers(iter([Line(1, 0, "{}", None)]), 2, "auto", {"device": device}, None)
    with (
        pytest.warns(UserWarning, match="waits for the cluster to grow to 2"),
        pytest.raises(KeyboardInterrupt),
    ):
        next(rows)
    asked = map_batches.call_args.kwargs
    assert (asked["num_gpus"], asked["fn_constructor_kwargs"]["device"]) == (1, "cuda")


@pytest.mark.parametrize("version", ["2.54.1", "2.64.0", "3.0.0.dev0"])
def test_a_ray_outside_the_extras_versions_is_refused(ray, monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    with pytest.raises(cudarun.CudarunError, match=r"needs Ray 2\.55 to 2\.63"), connected(None, 1):
        pass
    assert '"ray[data]>=2.55,<2.64"' in (ROOT / "pyproject.toml").read_text()
