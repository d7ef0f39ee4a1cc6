"""The benchmark against llama-batched-bench, on a tiny model and with a stand-in for the peer."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest

from cudarun.llm import session_of
from tests.devices import load_on
from tests.docs import ROOT
from tests.text.vocabularies import byte_level
from tests.tiny import save_tiny

# Its first run has the better prefill, and its second the better decode.
PEER = f"""#!{sys.executable}
import json, sys
with open(sys.argv[0] + ".log", "a") as log:
    print(*sys.argv[1:], file=log)
for t_pp, t_tg in (2.0, 8.0), (3.0, 4.0):
    print(json.dumps({{"n_kv_max": 0, "t_pp": t_pp, "t_tg": t_tg}}))
"""


@pytest.fixture
def bench(device, tmp_path, monkeypatch, capsys):
    """Runs the benchmark with some flags, and returns its rows."""
    save_tiny(tmp_path, "qwen3_moe")
    monkeypatch.syspath_prepend(ROOT / "bench")
    module = importlib.import_module("batched_bench")
    monkeypatch.setattr("cudarun.load", lambda **keywords: load_on(device, tmp_path))
    monkeypatch.setattr(module, "read_ceiling", lambda kernels: 1e12)

    def run(*flags):
        monkeypatch.setattr("sys.argv", ["bench", "-m", str(tmp_path), "--output-format", "jsonl", *flags])
        module.main()
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_different_sequences_use_more_experts_than_identical_ones(bench):
    different, identical = bench("--rows", "6x4,6x4i", "-ntg", "3")
    assert (different["sequences"], identical["sequences"]) == ("different", "identical")
    assert different["experts"] > identical["experts"] == 2
    assert different["speed_tg"] == pytest.approx(6 * 3 / different["t_tg"])
    assert different["speed_pp"] == pytest.approx(6 * 4 / different["t_pp"])


def test_the_peer_gets_the_same_work_and_its_better_times_count(bench, tmp_path):
    peer, plot = tmp_path / "peer", tmp_path / "plot.png"
    peer.write_text(PEER)
    peer.chmod(0o755)
    (row,) = bench("-npl", "2", "-npp", "5", "-ntg", "3", "--peer", str(peer), "--plot", str(plot))
    assert "-c 512 -npp 5 -ntg 3 -npl 2,2" in (tmp_path / "peer.log").read_text()
    assert (row["peer_speed_pp"], row["peer_speed_tg"]) == (2 * 5 / 2.0, 2 * 3 / 4.0)
    assert row["ratio_pp"] == pytest.approx(row["speed_pp"] / row["peer_speed_pp"])
    assert row["ratio_tg"] == pytest.approx(row["speed_tg"] / row["peer_speed_tg"])
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("ratio", "word"), [(0.96, "SLOWER"), (0.98, "level"), (1.02, "level"), (1.04, "faster")]
)
def test_the_speed_check_holds_its_rows_against_the_docs(device, tmp_path, monkeypatch, capsys, ratio, word):
    save_tiny(tmp_path, "qwen3")
    monkeypatch.syspath_prepend(ROOT / "bench")
    module = importlib.import_module("speed_check")

    def run(llm, work):
        row = module.documented(weights)[f"{work.batch:,}", f"{work.prompt:,}"]
        prefill, decode = (ratio * int(row[column].replace(",", "")) for column in ("Prefill", "Decode"))
        return SimpleNamespace(prefill=work.prompt_tokens / prefill, decode=work.batch * work.steps / decode)

    weights = "q8_0"
    monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr("cudarun.load", lambda **keywords: load_on(device, tmp_path))
    monkeypatch.setattr(sys, "argv", ["speed_check.py", "--weights", weights])
    with pytest.raises(SystemExit) as stopped:
        module.main()
    assert stopped.value.code == (word == "SLOWER")
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:]] == [word] * 8


def test_the_isolation_benchmark_times_both_probes_beside_a_load(tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.syspath_prepend(ROOT / "bench")
    module = importlib.import_module("isolation_bench")
    module.write_model(tmp_path)
    heavy, _ = module.make_cases()["long-prompts"]
    result = module.measure(tmp_path, heavy, seconds=0.5)
    assert (len(result.health), len(result.small), result.log_lines) == (10, 10, 0)
    assert max(result.health + result.small) < module.TIMEOUT_SECONDS
    assert 0 < result.peak_bytes < module.MOST_BYTES / 2


def test_the_gaps_of_streams_are_measured_while_a_prompt_is_read(device, tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3", num_hidden_layers=1)
    monkeypatch.syspath_prepend(ROOT / "bench")
    module, steps = importlib.import_module("stream_gaps"), []
    with load_on(device, tmp_path, max_rows=64) as llm:
        runner = session_of(llm).runner
        monkeypatch.setattr(
            runner, "submit", lambda step, submit=runner.submit: (steps.append(step), submit(step))
        )
        seconds, gap = module.read_beside_streams(llm, [7] * 400, streams=2)
    assert min(seconds, gap) > 0
    assert sum((step.row_tokens == 7).sum() == 62 for step in steps) == 400 // 62  # beside both streams


@pytest.mark.parametrize(("host_only", "unshared"), [(False, False), (True, False), (True, True)])
def test_the_grammar_benchmark_times_the_host_and_compares_the_rates(
    device, tmp_path, monkeypatch, capsys, host_only, unshared
):
    save_tiny(tmp_path, "qwen3_moe", vocab_size=512)
    byte_level().save(str(tmp_path / "small.json"))
    monkeypatch.syspath_prepend(ROOT / "bench")
    if not host_only:
        monkeypatch.setattr("cudarun.load", lambda model, **_: load_on(device, model, random_weights=True))
    flags = ["--tokenizer", tmp_path / "small.json", "--shape", tmp_path, *["--host-only"] * host_only]
    flags += ["--unshared"] * unshared
    monkeypatch.setattr("sys.argv", ["bench", *map(str, flags), "-B", "3", "--prompt", "2", "--steps", "4"])
    importlib.import_module("grammar_bench").main()
    rows = [line.removesuffix("%").split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["3", "1"], ["3", "2"], ["3", "3"]]
    assert all(len(row) == (6 if host_only else 9) and float(row[2]) > 0 < float(row[-1]) for row in rows)
