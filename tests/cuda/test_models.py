"""Whole models through the kernels, and the runner around them."""

import contextlib
import gc
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from cudarun import LLM, Sampling, load, ops
from cudarun.checkpoint import Checkpoint, open_checkpoint
from cudarun.cpu.runner import CpuRunner
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import SHIPPED
from cudarun.cuda.graphs import Graphs
from cudarun.cuda.launchers.heads import Heads
from cudarun.cuda.runner import CudaRunner
from cudarun.cuda.tables import StepSize
from cudarun.errors import CheckpointError, DeviceError
from cudarun.llm import session_of
from cudarun.model.config import LayerSpec
from cudarun.model.formats import WEIGHT_FORMATS
from cudarun.model.rope import Rope
from cudarun.protocol import LAST_SAMPLE, PAGE_TOKENS, SAMPLE, RunnerOptions, SlotStart, Step
from cudarun.session import Session
from tests.cuda.test_same_bits import job, run
from tests.devices import H200, SHAPE_30B, RecordingDevice, load_on
from tests.harness import HarnessDevice
from tests.tiny import FAMILIES, save_tiny

TOKENS = np.random.default_rng(0).integers(0, 259, 80).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "dense among sparse": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "gates not renormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
}
# Of the median token and of the mean: rounding may flip a token's choice between two close experts.
KL_LIMITS = {
    ("int8", "f16"): (1e-3, 6e-3),
    ("q8_0", "f16"): (1e-3, 6e-3),
    ("bf16", "f16"): (1e-4, 1e-3),
    ("q8_0", "int8"): (1e-3, 1e-2),
    ("int8", "int8"): (1e-3, 1e-2),
    ("bf16", "int8"): (3e-4, 1e-2),
}


def assert_close_in_kl(llm, model, tokens, formats):
    expected = model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
    actual = torch.from_numpy(llm.logits(tokens)).double().log_softmax(-1)
    divergence = (expected.exp() * (expected - actual)).sum(-1)
    assert divergence.median() < KL_LIMITS[formats][0]
    assert divergence.mean() < KL_LIMITS[formats][1]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    save_tiny(folder, "qwen3_moe", mlp_only_layers=[0])
    return folder


@pytest.mark.parametrize("formats", KL_LIMITS, ids="-".join)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(device, tmp_path, variant, formats):
    family, overrides = VARIANTS[variant]
    model = save_tiny(tmp_path, family, **overrides)
    with load_on(device, tmp_path, weights=formats[0], kv_cache=formats[1]) as llm:
        assert_close_in_kl(llm, model, TOKENS, formats)


@pytest.mark.parametrize("weights", ["int8", "q8_0"])
def test_a_model_of_odd_sizes_matches_transformers(device, tmp_path, weights):
    sizes = {"hidden_size": 576, "num_attention_heads": 6, "head_dim": 80, "moe_intermediate_size": 192}
    model = save_tiny(tmp_path, "qwen3_moe", vocab_size=2051, **sizes)
    with load_on(device, tmp_path, weights=weights) as llm:
        assert_close_in_kl(llm, model, TOKENS, (weights, "f16"))


@pytest.mark.parametrize("weights", ["int8", "q8_0"])
@pytest.mark.parametrize("in_bf16", [("down", "out"), ("gate", "up", "head"), ("q", "k", "v", "embedding")])
def test_each_matrix_may_have_its_own_format(device, tmp_path, monkeypatch, in_bf16, weights):
    def format_of(options, name, layer):
        return WEIGHT_FORMATS["bf16" if name in in_bf16 and layer != 2 else weights]

    model = save_tiny(tmp_path, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[0])
    with load_on(device, tmp_path, weights=weights) as llm:
        uniform = llm.logits(TOKENS)
    monkeypatch.setattr(RunnerOptions, "format_of", format_of)
    with load_on(device, tmp_path) as llm:
        assert_close_in_kl(llm, model, TOKENS, (weights, "f16"))
        assert not np.array_equal(llm.logits(TOKENS), uniform)


def test_layers_may_differ_in_their_heads_and_their_widths(device, tmp_path):
    save_tiny(tmp_path, "qwen3_moe", mlp_only_layers=[0])
    config = open_checkpoint(tmp_path).config
    first, second = config.layers
    rope = Rope(second.mixer.rope.frequencies[:12])
    other = LayerSpec(
        replace(second.mixer, heads=6, kv_heads=1, head_size=24, rope=rope),
        replace(second.mlp, experts=5, top_k=3, width=32),
    )
    config = replace(config, layers=(first, other, second))
    rng = np.random.default_rng(0)
    tensors = {
        key: rng.normal(0, spec.shape[-1] ** -0.5, spec.shape).astype(np.float32) + (len(spec.shape) == 1)
        for key, spec in config.every_tensor()
    }
    checkpoint = Checkpoint("mixed", config, tensors)
    options = RunnerOptions(max_context=128, max_batch=2, sampled_vocab=259, weights="bf16")
    with (
        LLM(Session(checkpoint, None, CudaRunner(checkpoint, options, device), options)) as llm,
        LLM(Session(checkpoint, None, CpuRunner(checkpoint, options), options)) as reference,
    ):
        (decoded,) = llm.generate(TOKENS, max_tokens=4)
        assert llm.score(TOKENS + decoded.token_ids)[0].logprobs[-4:] == decoded.logprobs
        assert np.median(np.abs(llm.logits(TOKENS) - reference.logits(TOKENS))) < 0.01
        assert llm.trace(TOKENS).counts.sum(1).tolist() == [0, 3 * len(TOKENS), 2 * len(TOKENS)]


def test_a_weight_that_is_not_finite_is_an_error_and_not_a_token(device, tmp_path):
    model = save_tiny(tmp_path, "qwen3")
    model.model.layers[0].mlp.down_proj.weight[3, 5] = float("nan")
    model.save_pretrained(tmp_path)
    for weights in WEIGHT_FORMATS:
        with (
            load_on(device, tmp_path, weights=weights) as llm,
            pytest.raises(CheckpointError, match="finite"),
        ):
            llm.generate(TOKENS, max_tokens=1, temperature=1.0)


def test_a_model_too_large_says_needed_and_free_before_it_allocates(device):
    with (
        mock.patch.object(device, "memory", return_value=(20 * 10**9, 24 * 10**9)),
        mock.patch.object(device, "allocate", side_effect=AssertionError("allocated")),
        pytest.raises(DeviceError, match=r"needs 3\d\.\d GB.* 20\.0 GB free"),
    ):
        load_on(device, SHAPE_30B, random_weights=True)


def test_memory_that_vanishes_during_the_load_is_a_device_error(device, moe):
    with (
        mock.patch.object(device, "allocate", side_effect=MemoryError("taken")),
        pytest.raises(DeviceError, match="out of memory while loading"),
    ):
        load_on(device, moe)


def test_an_edited_kernel_in_kernel_dir_is_used(device, moe, tmp_path):
    source = ops.kernel_source("embed.cu")
    edited = source.replace("tokens[row]", "7")
    assert edited != source
    (tmp_path / "embed.cu").write_text(edited)
    with load_on(device, moe) as shipped, load_on(device, moe, kernel_dir=str(tmp_path)) as llm:
        np.testing.assert_array_equal(llm.logits(TOKENS), shipped.logits([7] * len(TOKENS)))


@pytest.mark.parametrize(
    ("name", "score"), [("router.cu", "sums.scores[i]"), ("router_tf32.cu", "score")], ids=["plain", "both"]
)
def test_an_edited_router_kernel_has_its_effect_in_int8_too(device, moe, tmp_path, name, score):
    """router.cu is edited in both cases, and gives way to an edited router_tf32.cu."""
    (tmp_path / "router.cu").write_text(ops.kernel_source("router.cu") + "// edited\n")
    (tmp_path / name).write_text(ops.kernel_source(name).replace(f"expert] = {score};", "expert] = 0.f;"))
    with load_on(device, moe, weights="int8", kernel_dir=str(tmp_path)) as llm:
        experts = llm.trace(TOKENS[:5]).experts[1]
    assert (experts == np.arange(experts.shape[-1])).all()


def test_an_edited_route_kernel_has_its_effect_on_a_step_of_one_row_too(device, moe, tmp_path):
    (tmp_path / "route.cu").write_text(
        re.sub(r"(gates\[pair\] =).*", r"\1 0.25f;", ops.kernel_source("route.cu"))
    )
    with load_on(device, moe, kernel_dir=str(tmp_path)) as llm:
        for tokens in (TOKENS[:1], TOKENS[:5]):
            assert (llm.trace(tokens).gates[1] == 0.25).all()


@pytest.mark.parametrize("weights", ["int8", "q8_0"])
@pytest.mark.parametrize("multiprocessors", [4, 8, 132])
def test_the_fused_kernels_of_one_row_give_the_bits_of_the_separate_ones(
    device, tmp_path, monkeypatch, weights, multiprocessors
):
    sizes = {"hidden_size": 576, "moe_intermediate_size": 192, "num_experts": 37, "num_experts_per_tok": 3}
    save_tiny(tmp_path, "qwen3_moe", norm_topk_prob=multiprocessors == 8, **sizes)
    monkeypatch.setattr(device, "architecture", replace(device.architecture, multiprocessors=multiprocessors))
    monkeypatch.setattr("cudarun.cuda.launchers.one_row._MOST_UNITS", 256)
    with (
        load_on(device, tmp_path, weights=weights) as llm,
        mock.patch.object(device, "compile", wraps=device.compile) as built,
    ):
        alone, together = llm.trace(TOKENS[:1]), llm.trace(TOKENS[:2])
    assert {"gemv_normed", "gemv_mixed"} <= {call.args[1] for call in built.call_args_list}
    for name in ("residual", "experts", "gates"):
        np.testing.assert_array_equal(getattr(alone, name), getattr(together, name)[:, :1])


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("granitemoe", {}), ("qwen3_moe", {"hidden_size": 4352})],
    ids=["a residual multiplier", "more slices than warps"],
)
def test_one_fused_row_has_the_logits_that_it_has_among_others(device, tmp_path, monkeypatch, family, sizes):
    save_tiny(tmp_path, family, num_hidden_layers=1, **sizes)
    monkeypatch.setattr(device, "architecture", replace(device.architecture, multiprocessors=132))
    with (
        load_on(device, tmp_path, weights="int8") as llm,
        mock.patch.object(device, "compile", wraps=device.compile) as built,
    ):
        np.testing.assert_array_equal(llm.logits(TOKENS[:1]), llm.logits(TOKENS[:2])[:1])
    assert "gemv_mixed" in {call.args[1] for call in built.call_args_list}


def test_kernel_dir_may_be_a_copy_of_the_whole_folder_of_kernels(device, moe, tmp_path):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("*/embed.cu")
    path.write_text(path.read_text().replace("tokens[row]", "7"))
    with load_on(device, moe) as shipped, load_on(device, moe, kernel_dir=str(tmp_path)) as llm:
        np.testing.assert_array_equal(llm.logits(TOKENS), shipped.logits([7] * len(TOKENS)))


@pytest.mark.parametrize("name", ["embed.cu", "format.cuh"])
def test_a_compile_error_in_kernel_dir_names_its_file_and_line(device, moe, tmp_path, name):
    lines = [*ops.kernel_source(name).splitlines(), "constexpr int kBroken = not_declared;"]
    (tmp_path / name).write_text("\n".join(lines))
    with pytest.raises(DeviceError, match=rf"{re.escape(name)}[(:]{len(lines)}\b.*not_declared"):
        load_on(device, moe, kernel_dir=str(tmp_path)).logits(TOKENS)


def test_attentions_partials_grow_while_graphs_are_live(device, tmp_path):
    save_tiny(tmp_path, "qwen3", num_hidden_layers=1, max_position_embeddings=2048)
    prompt, sampling = job(1, 5 * 256 - 3, 6)  # the sixth chunk comes in the middle of decoding
    with load_on(device, tmp_path, max_rows=32, max_batch=32) as llm:
        (planner,) = session_of(llm).runner.model.planners
        llm.generate(prompt[:3], max_tokens=3)
        partials = planner.partials.count
        samples = llm.generate(prompt, 32, sampling=sampling)
        assert planner.partials.count > partials
        score = llm.score(prompt + samples[-1].token_ids)[0]
    assert score.logprobs[-6:] == samples[-1].logprobs


def test_a_full_batch_that_keeps_growing_seldom_loses_its_graphs():
    device, slots = RecordingDevice(H200), np.arange(4, dtype=np.int32)
    with (
        load_on(device, SHAPE_30B, random_weights=True, max_batch=4) as llm,
        mock.patch.object(device, "capture") as capture,
    ):
        for position in range(256, 16384, 256):
            rows = slots, np.full_like(slots, position), slots
            session_of(llm).runner.submit(Step([], [], [], *rows, slots, slots, np.full_like(slots, SAMPLE)))
        assert capture.call_count <= 6


@pytest.mark.parametrize(("gigabytes", "rows"), [(40, 4096), (141, 16384)])
def test_steps_are_as_large_as_memory_allows(gigabytes, rows):
    device = RecordingDevice(H200)
    device.memory = lambda: (gigabytes * 10**9,) * 2
    with load_on(device, SHAPE_30B, random_weights=True, weights="int8", max_rows=None, max_batch=256) as llm:
        assert session_of(llm).runner.max_rows == rows


@contextlib.contextmanager
def live_buffers(device):
    """The allocations that are made meanwhile, for as long as anything refers to them."""
    allocate, live = device.allocate, weakref.WeakValueDictionary()

    def tracked(nbytes):
        owner = allocate(nbytes)
        live[id(owner)] = owner  # a RecordingDevice's buffers of one size are equal
        return Buffer(owner.address, nbytes, owner)

    with mock.patch.object(device, "allocate", tracked):
        yield live


@pytest.mark.parametrize("total", [40 * 10**9, 80 * 10**9])  # the cache limits the context, or does not
def test_a_full_cache_leaves_room_for_a_whole_batch_that_shares_the_longest_context(total):
    device = RecordingDevice(H200)
    device.memory = lambda: (total, total)
    with live_buffers(device) as live, load_on(device, SHAPE_30B, random_weights=True, max_batch=256) as llm:
        runner = session_of(llm).runner
        context = min(session_of(llm).options.max_context, runner.grow(runner.max_pages) * PAGE_TOKENS)
        slots = np.arange(256, dtype=np.int32)
        rows = slots, np.full_like(slots, context - 1), slots
        runner.submit(Step([], [], [], *rows, slots, slots, np.full_like(slots, SAMPLE)))
        assert 0.89 < sum(buffer.nbytes for buffer in live.values()) / total <= 0.9


def test_close_frees_every_buffer_without_the_cycle_collector(device, moe):
    gc.disable()
    try:
        with live_buffers(device) as live, load_on(device, moe) as llm:
            run(llm, [job(seed, 5, 3) for seed in range(4)])
            assert live
        assert not live
    finally:
        gc.enable()


def test_two_models_run_at_once(device, moe):
    other = HarnessDevice() if isinstance(device, HarnessDevice) else type(device)()
    jobs = [job(seed, 5, 12) for seed in range(3)]
    with load_on(device, moe) as first, load_on(other, moe, weights="bf16") as second:
        expected = [run(first, jobs), run(second, jobs)]
        assert expected[0] != expected[1]
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(run, [first, second], [jobs, jobs])) == expected


@pytest.mark.parametrize(("full", "short"), [(4, 3), (8, 7)])
def test_a_short_batch_in_the_graph_of_a_long_one_changes_only_its_own_slots(device, moe, full, short):
    def decode(runner, slots, position):
        """One row for each slot, whose page has its own number. Returns the samples and all slots' state."""
        slots, first = np.array(slots, np.int32), position == 0
        starts = [SlotStart(s, Sampling(temperature=1.0), s, slots[:0], slots[:0]) for s in slots.tolist()]
        table = [(slot, 0, slot) for slot in slots.tolist()]
        positions, tokens = (
            np.full_like(slots, position),
            slots if first else np.full_like(slots, LAST_SAMPLE),
        )
        outputs = np.arange(len(slots), dtype=np.int32), slots, np.full_like(slots, SAMPLE)
        runner.submit(Step(starts * first, [], table * first, slots, positions, tokens, *outputs))
        result, last = runner.collect(), runner.model.sampler.last_samples
        buffers = [(runner.model.pages.pages[slot], last.region(4 * slot, 4)) for slot in range(full)]
        state = [[device.download(buffer)().tobytes() for buffer in pair] for pair in buffers]
        return result.tokens.tolist(), result.logprobs.tolist(), state

    results = []
    for use_graphs in (True, False):
        with load_on(device, moe) as llm:
            runner = session_of(llm).runner
            runner.graphs.enabled = use_graphs
            runner.grow(full)
            before = decode(runner, range(full), 0)[2]
            with mock.patch("cudarun.cuda.graphs._bucket", lambda count: count and full):
                results.append(decode(runner, range(full - short, full), 1))
            assert len(runner.graphs.captured) == use_graphs
        changed = [slot for slot in range(full) if results[-1][2][slot] != before[slot]]
        assert changed == list(range(full - short, full))
    assert results[0] == results[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize(("matrix", "value"), [("self_attn.v_proj", float("nan")), ("mlp.down_proj", 1e30)])
def test_a_nan_value_or_an_overflowing_norm_is_an_error(device, tmp_path, on_cpu, matrix, value):
    model = save_tiny(tmp_path, "llama")
    model.get_parameter(f"model.layers.0.{matrix}.weight")[3, 5] = value
    model.save_pretrained(tmp_path)
    llm = (
        load(tmp_path, device="cpu", weights="bf16") if on_cpu else load_on(device, tmp_path, weights="bf16")
    )
    with llm:
        for prompt in (TOKENS[:1], TOKENS[:9]):
            with pytest.raises(CheckpointError, match="not finite"):
                llm.generate(prompt, max_tokens=2)


def test_running_out_of_memory_fails_only_that_call(device, moe):
    with load_on(device, moe) as llm:
        expected = run(llm, [job(0, 5, 3)])
        full = mock.patch.object(device, "allocate", side_effect=MemoryError)
        with full, pytest.raises(DeviceError, match="out of memory"):
            llm.generate(TOKENS[:5], repetition_penalty=1.1)
        assert run(llm, [job(0, 5, 3)]) == expected


def test_prompts_of_like_lengths_share_a_graph_and_keep_their_bits(device, moe):
    prompts = [TOKENS[:length] for length in (64, 49, 60)]
    with load_on(device, moe) as llm:
        graphed = [llm.generate(prompt, max_tokens=1) for prompt in prompts]
        assert [capacity.rows for capacity in session_of(llm).runner.graphs.captured] == [64]
        session_of(llm).runner.graphs.enabled = False
        eager = [llm.generate(prompt, max_tokens=1) for prompt in prompts]
    assert [out[0].logprobs for out in graphed] == [out[0].logprobs for out in eager]


def test_only_decode_gets_graphs_once_there_are_many(device, moe):
    with mock.patch("cudarun.cuda.graphs._MOST_GRAPHS", 0), load_on(device, moe) as llm:
        llm.generate(TOKENS, max_tokens=3, ignore_eos=True)
        assert [capacity.rows for capacity in session_of(llm).runner.graphs.captured] == [1]


@pytest.mark.parametrize(
    ("lengths", "gets_graph"),
    [([1, 1], True), ([512], True), ([2, 9], True), ([513], False), ([1, 9], False)],
)
def test_a_large_model_has_graphs_for_decoding_and_for_short_prefills_but_not_for_both_at_once(
    lengths, gets_graph
):
    slots = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    last = np.cumsum(lengths) - 1
    step = Step([], [], [], slots, slots, slots, last, slots[last], slots[last])
    assert bool(Graphs(StepSize(4096, 256), layer_bytes=1e9).capacity(step, {})) == gets_graph


def test_a_step_runs_without_its_graph_if_the_capture_is_spoilt(device, moe):
    with load_on(device, moe) as llm:
        with mock.patch.object(device, "capture", side_effect=DeviceError("spoilt")):
            eager = run(llm, [job(0, 5, 3)])
        assert not session_of(llm).runner.graphs.captured
        assert run(llm, [job(0, 5, 3)]) == eager
        assert session_of(llm).runner.graphs.captured


@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 128])
def test_an_int8_cache_takes_at_most_55_percent_of_the_f16_one(head_size):
    int8, f16 = (Heads(8, 2, head_size, int8_cache).tile_bytes for int8_cache in (True, False))
    assert int8 <= 0.55 * f16
