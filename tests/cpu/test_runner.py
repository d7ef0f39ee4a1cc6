from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from cudarun.checkpoint import open_checkpoint
from cudarun.cpu.blocks.attention import attend, round_to_int8
from cudarun.cpu.blocks.experts import route
from cudarun.cpu.runner import CpuRunner
from cudarun.cpu.sampler import sample
from cudarun.errors import DeviceError
from cudarun.host_memory import free_host_bytes
from cudarun.model.formats.q8_0 import quantize_q8_0, round_to_q8_0
from cudarun.model.tensors import to_float32
from cudarun.protocol import LAST_SAMPLE, PAGE_TOKENS, SAMPLE, RunnerOptions, SlotStart, Step
from cudarun.sampling import Sampling
from tests.tiny import ALL_FAMILIES, save_tiny

TOKENS = np.random.default_rng(0).integers(0, 259, 150).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


def ints(values):
    return np.array(values, np.int32)


def open_runner(folder, **options):
    defaults = {"max_context": 256, "max_batch": 4, "sampled_vocab": 259, "weights": "bf16"}
    runner = CpuRunner(open_checkpoint(folder), RunnerOptions(**defaults | options))
    pages = 16 + 4 * runner.state_pages
    assert runner.grow(pages) == pages
    return runner


def page_of(slot, index):
    return 15 - slot - 4 * index


def state_pages_of(runner, slot):
    return [16 + slot + 4 * index for index in range(runner.state_pages)]


def run(runner, *chunks, target=0, sampling=None, copies=()):
    """Runs (slot, first position, tokens) chunks. Every row is scored, or the last one samples."""
    rows = [(slot, at + i, token) for slot, at, tokens in chunks for i, token in enumerate(tokens)]
    slots, positions, tokens = map(ints, zip(*rows, strict=True))
    outputs = ints([len(rows) - 1] if target == SAMPLE else range(len(rows)))
    starts = [SlotStart(s, sampling or Sampling(), 5, ints(t), ints([])) for s, at, t in chunks if at == 0]
    table = [(slot, index, page_of(slot, index)) for slot, _, _ in chunks for index in range(4)]
    targets = np.full_like(outputs, target)
    step = Step(starts, copies, table, slots, positions, tokens, outputs, slots[outputs], targets, True)
    states = [(slot, state_pages_of(runner, slot)) for slot, _, _ in chunks if runner.state_pages]
    runner.submit(replace(step, states=states))
    return runner.collect()


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    return folder, save_tiny(folder, "qwen3_moe", mlp_only_layers=[0])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in ALL_FAMILIES),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 80, "rope_parameters": YARN}),
    ],
)
def test_logits_and_size_equal_those_of_transformers(tmp_path, family, overrides):
    model = save_tiny(tmp_path, family, **overrides)
    runner = open_runner(tmp_path)
    logits = run(runner, (0, 0, TOKENS)).logits
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, model(torch.tensor([TOKENS])).logits[0], atol=1e-4, equal_nan=False)
    assert runner.weight_bytes == 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("family", "kv_cache"), [("qwen3_moe", "f16"), ("qwen3_moe", "int8"), ("qwen3_5", "f16")]
)
def test_chunks_among_other_sequences_give_the_logits_of_one_pass(tmp_path, family, kv_cache):
    save_tiny(tmp_path, family, mlp_only_layers=[0])
    runner = open_runner(tmp_path, kv_cache=kv_cache)
    expected, parts = run(runner, (0, 0, TOKENS)).logits, []
    for first, end in [(0, 63), (63, 64), (64, 65), (65, 150)]:
        result = run(runner, (2, first, TOKENS[::-1][first:end]), (1, first, TOKENS[first:end]))
        parts.append(result.logits[end - first :])
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-4 if kv_cache == "f16" else 1e-2)


def test_a_copied_page_continues_its_sequence(moe):
    runner = open_runner(moe[0])
    expected = run(runner, (0, 0, TOKENS[:PAGE_TOKENS]), (1, 0, [1])).logits[40:PAGE_TOKENS]
    result = run(runner, (1, 40, TOKENS[40:PAGE_TOKENS]), copies=[(page_of(0, 0), page_of(1, 0))])
    np.testing.assert_allclose(result.logits, expected, atol=1e-4)


@pytest.mark.parametrize("formats", [{"weights": "q8_0"}, {"weights": "int8"}, {"kv_cache": "int8"}])
def test_int8_formats_move_the_logits_a_little(moe, formats):
    exact, rounded = (run(open_runner(moe[0], **options), (0, 0, TOKENS)).logits for options in ({}, formats))
    assert 1e-3 < np.median(np.abs(exact - rounded)) < 0.03


def test_samples_feed_the_next_step_and_its_penalties_and_avoid_padding_ids(moe):
    sampling = Sampling(temperature=0.7, repetition_penalty=1.5, frequency_penalty=2, top_logprobs=3)
    runner, prompt, generated = open_runner(moe[0], sampled_vocab=9), [1, 2, 200], []
    for position in range(2, 14):
        chunk = (1, position, [LAST_SAMPLE]) if generated else (1, 0, prompt)
        result = run(runner, chunk, target=SAMPLE, sampling=sampling)
        logprobs = moe[1](torch.tensor([prompt + generated])).logits[0, -1].log_softmax(-1)
        generated.append(sample(result.logits[0, :9], sampling, 5, position, prompt, generated))
        assert result.tokens.tolist() == generated[-1:]
        assert result.logprobs[0] == pytest.approx(logprobs[generated[-1]].item(), abs=1e-4)
        assert list(result.top_logprobs[0]) == logprobs.topk(3).indices.tolist()


def test_logits_that_are_not_finite_give_a_nan_logprob(tmp_path):
    model = save_tiny(tmp_path, "mixtral")
    model.model.embed_tokens.weight[7] = np.inf
    model.save_pretrained(tmp_path)
    result = run(open_runner(tmp_path), (0, 0, [7]), (1, 0, [8]), target=3)
    assert np.isnan(result.logprobs).tolist() == [True, False]
    assert result.tokens.tolist() == [3, 3]


def test_the_observer_sees_each_layer_as_transformers_does(moe):
    runner, seen = open_runner(moe[0]), []
    runner.observer = lambda *arguments: seen.append(arguments)
    run(runner, (0, 0, TOKENS))
    expected = moe[1](torch.tensor([TOKENS]), output_hidden_states=True, output_router_logits=True)
    (first, residual, *routing), (second, _, experts, gates) = seen
    assert (first, second, routing) == (0, 1, [None, None])
    np.testing.assert_allclose(residual, expected.hidden_states[1][0], atol=1e-4)
    best = expected.router_logits[-1].topk(2)
    np.testing.assert_array_equal(experts, best.indices)
    np.testing.assert_allclose(gates, best.values.softmax(-1), atol=1e-4)


def test_router_ties_go_to_the_lower_expert(moe):
    experts, gates = route(
        np.array([[0, 1, 1, 1]], np.float32), open_checkpoint(moe[0]).config.expert_blocks[0]
    )
    assert (experts.tolist(), gates.tolist()) == ([[1, 2]], [[0.5, 0.5]])


def test_huge_attention_scores_stay_finite():
    keys, values = np.full((1, 2, 128), 30, np.float32), np.eye(2, 128, dtype=np.float32)[None]
    assert attend(keys.swapaxes(0, 1), keys, values)[:, 0, :2].tolist() == [[1, 0], [0.5, 0.5]]


def test_q8_0_rounding_pads_a_last_block_and_leaves_q8_0_alone():
    matrix = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    matrix[:, 40:] = 0
    stored = quantize_q8_0(matrix)
    np.testing.assert_array_equal(round_to_q8_0(matrix[:, :40].copy()), to_float32(stored)[:, :40])
    stored["values"] //= 3
    np.testing.assert_array_equal(round_to_q8_0(stored), to_float32(stored))


def test_int8_rounding_scales_each_vector_on_its_own():
    vectors = np.array([[254, 2.9, -3.1], [0, 0, 0], [-127, 0.4, 0.6]], np.float32)
    assert round_to_int8(vectors).tolist() == [[254, 2, -4], [0, 0, 0], [-127, 0, 1]]


def test_a_model_too_large_for_memory_is_refused_before_loading(tmp_path):
    transformers.MixtralConfig(architectures=["MixtralForCausalLM"], num_local_experts=256).save_pretrained(
        tmp_path
    )
    with pytest.raises(DeviceError, match=r"needs 5,7\d\d\.\d GB of memory and .* GB is free"):
        CpuRunner(open_checkpoint(tmp_path, random_weights=True), RunnerOptions(64, 1, 32000))


@pytest.mark.parametrize(("limit", "free"), [("max", 2048), ("1500", 1000)])
def test_free_memory_respects_a_container_limit(tmp_path, limit, free):
    files = {
        "proc/meminfo": "MemAvailable: 2 kB",
        "sys/fs/cgroup/memory.max": limit,
        "sys/fs/cgroup/memory.stat": "anon 500\nfile 900",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == free
