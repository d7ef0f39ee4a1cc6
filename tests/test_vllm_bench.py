"""The benchmark against vLLM, on a tiny model and with a stand-in for vLLM's package."""

import importlib
import json
import sys

import pytest

import cudarun
from tests.docs import ROOT
from tests.tiny import save_tiny

STAND_IN = """
import json, os, types, torch
from vllm.model_executor.model_loader import LOADERS

__version__ = "0.0"
SamplingParams = types.SimpleNamespace

def note(**entry):
    with open(os.environ["STAND_IN_LOG"] + os.environ["VLLM_BATCH_INVARIANT"], "a") as log:
        print(json.dumps(entry), file=log)

class LLM:
    def __init__(self, folder, load_format, **options):
        print("a line of its log")
        config = json.load(open(folder + "/config.json"))
        weights = {
            "experts.w2_weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn),
            "experts.w2_weight_scale_inv": torch.zeros(2, 2),
            "mlp.gate.weight": torch.zeros(256, 256),
            "input_layernorm.weight": torch.zeros(4),
        }
        model = types.SimpleNamespace(named_parameters=weights.items)
        described = types.SimpleNamespace(hf_config=types.SimpleNamespace(**config))
        LOADERS[load_format]().load_weights(model, described)
        codes, scales, router, norm = (tensor.float() for tensor in weights.values())
        spreads = [float(codes.std() * scales.mean()), float(router.std()), float(norm.mean())]
        note(config=config, options=options, spreads=spreads)

    def generate(self, prompts, settings, use_tqdm):
        lengths = [setting.max_tokens for setting in settings]
        note(prompts=[prompt["prompt_token_ids"] for prompt in prompts], lengths=lengths)
        outputs = [types.SimpleNamespace(token_ids=[7] * length) for length in lengths]
        return [types.SimpleNamespace(outputs=[output]) for output in outputs]
"""
LOADERS = """
LOADERS = {}

def register_model_loader(name):
    return lambda loader: LOADERS.setdefault(name, loader)
"""
DUMMY_LOADER = """
class DummyModelLoader:
    def load_weights(self, model, model_config):
        pass
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """The module, with short calls on the CPU, and flags for the stand-in."""
    save_tiny(tmp_path / "model", "qwen3_moe")
    loaders = tmp_path / "site/vllm/model_executor/model_loader"
    loaders.mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text(STAND_IN)
    (loaders / "__init__.py").write_text(LOADERS)
    (loaders / "dummy_loader.py").write_text(DUMMY_LOADER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "log"))
    monkeypatch.syspath_prepend(ROOT / "bench")
    module, load = importlib.import_module("vllm_bench"), cudarun.load
    monkeypatch.setattr(module, "STEPS", 4)
    monkeypatch.setattr("workload.MIXED_PROMPTS", (2, 9))
    monkeypatch.setattr("workload.MIXED_OUTPUTS", (1, 5))
    monkeypatch.setattr(cudarun, "load", lambda model, **options: load(model, **options | {"device": "cpu"}))
    flags = ["-m", str(tmp_path / "model"), "--vllm", sys.executable, "--rows", "3x5", "--requests", "4"]
    monkeypatch.setattr(sys, "argv", ["bench", *flags])
    return module


def test_every_engine_gets_the_same_calls(bench, tmp_path, monkeypatch, capfd):
    calls, call = [], bench.call_cudarun

    def note(llm, prompts, lengths):
        calls.append({"prompts": prompts, "lengths": lengths})
        return call(llm, prompts, lengths)

    monkeypatch.setattr(bench, "call_cudarun", note)
    sys.argv += ["--invariant", "--vllm-options", '{"max_num_seqs": 64}']
    bench.main()

    table = [line.split(" | ") for line in capfd.readouterr().out.splitlines()[2:]]
    engines = ["| cudarun", "| vLLM 0.0", "| vLLM 0.0, batch-invariant"]
    assert [row[:2] for row in table] == [
        [name, row] for name in engines for row in ("3 x 5", "4 mixed requests")
    ]
    assert table[2][-1] == "1 |", "the stand-in's sequences all have one token"
    for mode in "01":
        start, *theirs = map(json.loads, (tmp_path / f"log{mode}").read_text().splitlines())
        assert theirs == calls
        assert start["spreads"] == pytest.approx([0.002, 0.02, 1], rel=0.05)
        assert start["config"]["quantization_config"]["weight_block_size"] == [128, 128]
        assert (start["options"]["max_num_seqs"], start["options"]["enable_prefix_caching"]) == (64, False)


def test_decode_is_timed_without_its_prefill(bench):
    def engine(prompts, lengths):
        return 0.5 + 0.25 * (lengths[0] - 1), [[index] * length for index, length in enumerate(lengths)]

    (row,) = bench.measure(engine, [[[0] * 1000] * 3])
    assert row == {"pl": 3, "pp": 1000, "speed_pp": 6000, "speed_tg": 12, "distinct_tokens": 3}


def test_an_engine_that_stops_early_is_not_timed(bench):
    with pytest.raises(SystemExit, match="fewer tokens"):
        list(bench.measure(lambda prompts, lengths: (1.0, [[7]]), [[[0] * 5]]))


def test_a_python_without_vllm_ends_the_benchmark_with_its_error(bench, monkeypatch, capfd):
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(SystemExit, match="vLLM ended with status 1"):
        bench.main()
    assert "No module named 'vllm'" in capfd.readouterr().err


def test_the_plot_has_a_line_and_a_bar_for_each_engine(bench, tmp_path, monkeypatch, capfd):
    sys.argv += ["--invariant", "--output-format", "jsonl"]
    bench.main()
    (tmp_path / "vllm.jsonl").write_text(capfd.readouterr().out)
    row = {"pl": 3, "pp": 5, "speed_pp": 40, "speed_tg": 30, "peer_speed_pp": 20, "peer_speed_tg": 10}
    rows = [row | {"sequences": "different"}, row | {"sequences": "identical", "peer_speed_tg": 99}]
    (tmp_path / "llama.jsonl").write_text("\n".join(map(json.dumps, rows)))

    plot, figures = importlib.import_module("plot_peers"), []
    monkeypatch.setattr(plot, "DECODE_PROMPT", 5)
    monkeypatch.setattr(plot, "PREFILL_ROWS", [(3, 5)])
    monkeypatch.setattr(plot.Figure, "savefig", lambda figure, path, dpi: figures.append(figure))
    monkeypatch.setattr(sys, "argv", ["plot", f"{tmp_path}/vllm.jsonl", f"{tmp_path}/llama.jsonl", "x.png"])
    plot.main()

    decode, prefill = figures[0].axes
    lines = {line.get_label(): list(line.get_ydata()) for line in decode.lines}
    assert list(lines) == list(plot.STYLES)
    assert (lines["cudarun, Q8_0"], lines["llama.cpp, Q8_0"]) == ([30], [10])
    heights = [bar.get_height() for bar in prefill.patches]
    assert (len(heights), heights[1], heights[-1]) == (5, 40, 20)


def test_the_plot_takes_each_speed_from_the_best_of_several_settings(bench):
    row = {"engine": "vLLM 0.0", "pl": 3, "pp": 5}
    rows = [row | {"speed_pp": 40, "speed_tg": 10}, row | {"speed_pp": 20, "speed_tg": 30}]
    assert importlib.import_module("plot_peers").speeds_by_engine(rows, []) == {
        "vLLM, FP8": {(3, 5): (40, 30)}
    }
