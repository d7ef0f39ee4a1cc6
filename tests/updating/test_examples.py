"""The manual's training loop, and the benchmark of updates."""

import importlib
import re

import pytest
import torch

from tests.devices import load_on
from tests.docs import ROOT, examples
from tests.harness import HarnessDevice
from tests.tiny import save_tiny


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:running on the CPU")
def test_a_step_of_the_grpo_loop_favours_the_better_replies_in_the_model_that_samples(device):
    settings, loop, *others = examples("docs/training.md")
    names = {}
    exec(settings, names)
    names.update(STEPS=1, PROMPTS=1, GROUP=4, MAX_TOKENS=4)
    exec(loop, names)
    with names["llm"] as llm, torch.no_grad():
        outs, advantages = names["outs"], names["advantages"].cpu()
        scores = llm.score(outs[0].prompt_token_ids, continuations=[out.token_ids for out in outs])
        gains = [
            (sum(new.logprobs) - sum(old.logprobs)) / len(old.logprobs)
            for new, old in zip(scores, outs, strict=True)
        ]
        assert advantages @ torch.tensor(gains) > 0.1
        if not isinstance(device, HarnessDevice):  # a GPU rounds matrices, which can move a logprob by 0.8
            for matrix in (weight for weight in names["policy"].parameters() if weight.ndim > 1):
                matrix.copy_(matrix.bfloat16())
        assert scores[0].logprobs == pytest.approx(names["trainer_logprobs"](outs)[0].tolist(), abs=0.1)
        for block in others:
            exec(block, names)


@pytest.mark.gpu
@pytest.mark.hub
def test_the_grpo_loop_s_reward_rises(capsys):
    names = {}
    for block in examples("docs/training.md")[:2]:
        exec(block, names)
    names["llm"].close()
    rewards = [float(reward) for reward in re.findall(r"mean reward (\S+)", capsys.readouterr().out)]
    assert sum(rewards[-5:]) / 5 > rewards[0] + 0.2


@pytest.mark.parametrize("limit", [0, 1000])
def test_the_benchmark_holds_updates_and_scores_to_their_limits(device, tmp_path, monkeypatch, capsys, limit):
    save_tiny(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=2, moe_intermediate_size=32)
    monkeypatch.syspath_prepend(ROOT / "bench")
    module = importlib.import_module("training_bench")
    for name, value in {"REPEATS": 1, "UPDATE_SECONDS": limit, "SCORE_RATIO": limit}.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("cudarun.load", lambda model, **_: load_on(device, model, weights="int8"))
    flags = ["--context", "3", "--endings", "2", "--ending-tokens", "2", "--trainer-device", "cpu"]
    monkeypatch.setattr("sys.argv", ["bench", "--shape", str(tmp_path), *flags])
    with pytest.raises(SystemExit) as stopped:
        module.main()
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[1]) == (6, "Against scoring each alone: the same bits")
    assert (stopped.value.code, sum("MISSES" in line for line in lines)) == (
        (False, 0) if limit else (True, 5)
    )
