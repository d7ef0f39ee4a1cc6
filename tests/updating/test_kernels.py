"""update_weights through the kernels, from the host and from the device's own memory."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from cudarun import DeviceError, RequestError
from cudarun.cuda import weight_writer
from cudarun.cuda.driver.device import Buffer
from cudarun.cuda.driver.launch import Kernels
from cudarun.llm import session_of
from tests.checkpoint.helpers import IDS, Q8_0, read_tensors, save_gguf
from tests.devices import load_on
from tests.harness import HarnessDevice
from tests.updating.helpers import OnDevice, assert_same_logits, copy_tensors, save_old_and_new, to_device

LAYER = "model.layers.0."
SMALL = {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 96}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_old_and_new(tmp_path_factory.mktemp("moe"), "qwen3_moe", **SMALL)


def weight_bytes(device, llm):
    """All of the allocation that holds the model's weights."""
    runner = session_of(llm).runner
    first = runner.model._head.buffer
    return device.download(Buffer(first.address, runner.weight_bytes, first.owner))()


def assert_same_bytes(device, llm, fresh):
    with fresh:
        np.testing.assert_array_equal(weight_bytes(device, llm), weight_bytes(device, fresh))


@pytest.mark.parametrize("weights", ["int8", "q8_0", "bf16"])
def test_tensors_from_the_device_and_the_host_in_both_layouts_give_a_fresh_load_s_bytes(device, moe, weights):
    stacked, by_expert = moe.model.state_dict(), read_tensors(moe.new)
    assert stacked.keys() != by_expert.keys()
    with load_on(device, moe.new, weights=weights) as fresh:
        expected = weight_bytes(device, fresh)
    for tensors in (stacked, by_expert):
        for pairs in (tensors, to_device(device, tensors), to_device(device, tensors, torch.float32)):
            with load_on(device, moe.old, weights=weights) as llm:
                assert (weight_bytes(device, llm) != expected).any()
                llm.update_weights(pairs)
                np.testing.assert_array_equal(weight_bytes(device, llm), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3_5_moe", {"num_experts": 3}),
        ("qwen3_5_moe", {"num_experts": 3, "shared_expert_intermediate_size": 32}),
    ],
    ids=["tied, with biases", "joined shared expert", "separate shared expert"],
)
def test_other_families_give_a_fresh_load_s_bytes(device, tmp_path, family, settings):
    saved = save_old_and_new(tmp_path, family, **settings)
    with load_on(device, saved.old, weights="int8") as llm:
        llm.update_weights(to_device(device, saved.model.state_dict()))
        assert_same_bytes(device, llm, load_on(device, saved.new, weights="int8"))


def test_a_gguf_s_order_of_value_heads_is_kept(device, tmp_path):
    saved = save_old_and_new(tmp_path, "qwen3_5")
    with load_on(device, save_gguf(saved.old, saved.model, types=lambda name: Q8_0)) as llm:
        llm.update_weights(to_device(device, saved.model.state_dict()))
        assert_same_bytes(device, llm, load_on(device, save_gguf(saved.new, saved.model)))


def test_one_tensor_at_a_time_leaves_those_that_share_its_buffer(device, tmp_path):
    saved = save_old_and_new(tmp_path, "qwen3_moe", **SMALL)
    names = [
        "post_attention_layernorm",
        "mlp.gate",
        "self_attn.k_norm",
        "self_attn.k_proj",
        "mlp.experts.1.up_proj",
    ]
    with load_on(device, saved.old, weights="int8") as llm:
        for name in names:
            llm.update_weights(copy_tensors(saved.new, saved.old, [f"{LAYER}{name}.weight"]))
            assert_same_bytes(device, llm, load_on(device, saved.old, weights="int8"))


def test_graphs_stay_valid_and_no_prefix_survives(device, moe):
    settings = {"max_tokens": 3, "temperature": 1.0, "seed": 0}
    with load_on(device, moe.old, weights="int8", prefix_cache=True) as llm:
        llm.generate(IDS * 2, **settings)
        captured = session_of(llm).runner.graphs.captured
        before = dict(captured)
        llm.update_weights(to_device(device, moe.model.state_dict()))
        with load_on(device, moe.new, weights="int8") as fresh:
            assert llm.generate(IDS * 2, **settings) == fresh.generate(IDS * 2, **settings)
    assert before
    assert captured == before


def test_a_device_s_matrices_are_read_where_they_lie_with_a_launch_for_all_experts(device, moe):
    matrices = {name: tensor for name, tensor in moe.model.state_dict().items() if "experts" in name}
    pairs = to_device(device, matrices)
    with (
        load_on(device, moe.old, weights="int8") as llm,
        mock.patch.object(Kernels, "launch", autospec=True, side_effect=Kernels.launch) as launch,
        mock.patch.multiple(device, allocate=None, upload=None, download=None, copy=None),
    ):
        llm.update_weights(pairs)
    assert launch.call_count == 3  # gate, up and down
    assert [tensor.streams for tensor in pairs.values()] == [[device.stream_handle]] * 2


def test_a_tensor_is_exported_while_the_model_s_gpu_is_current(device, moe):
    name = "model.norm.weight"
    tensor, calls = to_device(device, {name: moe.model.model.norm.weight})[name], []
    export = tensor.__dlpack__
    tensor.__dlpack__ = lambda stream: calls.append("export") or export(stream=stream)

    @contextlib.contextmanager
    def noting():
        calls.append("enter")
        yield
        calls.append("leave")

    with load_on(device, moe.old) as llm, mock.patch.object(weight_writer, "keeping_current_gpu", noting):
        llm.update_weights({name: tensor})
    assert calls[:3] == ["enter", "export", "leave"]


def test_an_iterator_may_reuse_its_buffer(device, moe):
    """Each tensor is waited for before the next is asked for."""
    experts = {name: tensor for name, tensor in read_tensors(moe.new).items() if "up_proj" in name}
    buffer = OnDevice(device, next(iter(experts.values())))

    def pairs(synchronize):
        for name, tensor in experts.items():
            buffer.assign(tensor)
            synchronize.reset_mock()
            yield name, buffer
            synchronize.assert_called()

    with load_on(device, moe.old, weights="int8") as llm, load_on(device, moe.old, weights="int8") as other:
        with mock.patch.object(device, "synchronize", wraps=device.synchronize) as synchronize:
            llm.update_weights(pairs(synchronize))
        other.update_weights(experts)
        assert_same_bytes(device, llm, other)


def test_a_tensor_on_another_gpu_or_with_gaps_is_refused(device, moe):
    name = f"{LAYER}self_attn.q_proj.weight"
    transposed, far = OnDevice(device, torch.ones(64, 128).T), OnDevice(device, torch.ones(128, 64))
    far.__dlpack_device__ = lambda: (2, 7)
    with load_on(device, moe.old, weights="int8") as llm:
        with pytest.raises(RequestError, match=r"q_proj\.weight is on a GPU and is not contiguous"):
            llm.update_weights({name: transposed})
        with pytest.raises(RequestError, match="is on GPU 7 and the model is on GPU 0"):
            llm.update_weights({name: far})


def test_an_update_gives_its_memory_back_and_can_be_repeated_after_running_out(moe):
    device = HarnessDevice()
    with load_on(device, moe.old, weights="int8") as llm:
        free, _ = device.memory()
        with (
            mock.patch.object(device, "allocate", side_effect=MemoryError("full")),
            pytest.raises(DeviceError, match="no memory is left to update the weights"),
        ):
            llm.update_weights(moe.model.state_dict())
        llm.update_weights(moe.model.state_dict())
        assert device.memory()[0] == free
        assert_same_logits(llm, load_on(device, moe.new, weights="int8"), IDS[:3])


@pytest.mark.gpu
def test_cupy_s_arrays_are_read_after_the_work_on_their_stream(device, moe):
    cupy = device.cupy
    with load_on(device, moe.old, weights="int8") as llm, cupy.cuda.Stream(non_blocking=True) as stream:
        values = {name: cupy.asarray(tensor.numpy()) for name, tensor in moe.model.state_dict().items()}
        pairs = {name: cupy.zeros_like(array) for name, array in values.items()}
        ballast = cupy.ones(1 << 26)
        llm.update_weights(pairs)  # compiles, so that the next is quick
        stream.synchronize()
        for _ in range(1000):
            ballast += 1
        for name, array in values.items():
            pairs[name][...] = array
        llm.update_weights(pairs)
        assert_same_bytes(device, llm, load_on(device, moe.new, weights="int8"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch for CUDA")
def test_pytorch_s_bf16_parameters_are_read_on_the_gpu(device, moe):
    with load_on(device, moe.old, weights="int8") as llm, torch.cuda.stream(torch.cuda.Stream()):
        llm.update_weights(
            (name, torch.nn.Parameter(tensor.cuda().bfloat16()))
            for name, tensor in moe.model.named_parameters()
        )
        assert_same_bytes(device, llm, load_on(device, moe.new, weights="int8"))
