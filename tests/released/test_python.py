"""The Python interface of release 0.1.0. A later release may add to it, and may take nothing away."""

import functools
import importlib
import inspect
from dataclasses import fields
from inspect import Parameter
from unittest.mock import ANY as ANY_DEFAULT

import numpy as np
import pytest

import cudarun
from cudarun import ops, serve
from cudarun.explore.profile import Profile, Stage
from cudarun.explore.trace import Trace
from cudarun.ops import call
from cudarun.text import Tokenizer

NAMES = {
    "cudarun": "LLM CheckpointError Completion CudarunError Delta DeviceError RequestError Sampling Score "
    "generate load ops",
    "cudarun.ops": "Quantized decode_attention dequantize kernel_source matmul moe prefill_attention "
    "quantize rms_norm rope round_activations route softmax swiglu",
    "cudarun.serve": "RayWorker",
}


def released_load(
    model=None,
    *,
    device="auto",
    weights=ANY_DEFAULT,
    kv_cache="f16",
    max_context=None,
    max_batch=256,
    gpu_memory_fraction=0.9,
    prefix_cache=True,
    revision=None,
    random_weights=False,
    kernel_dir=None,
): ...


def released_sampling(
    *,
    max_tokens=128,
    temperature=0.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias=None,
    seed=None,
    stop=(),
    stop_token_ids=(),
    ignore_eos=False,
    top_logprobs=0,
): ...


def released_moe(
    x, router, gate, up, down, top_k, *, norm=None, epsilon=1e-06, renormalize=True, format="q8_0"
): ...


# Each value has the released parameters of the function that its key names.
SIGNATURES = {
    "load": released_load,
    "generate": lambda prompt, B=1, *, model=None, **keywords: None,
    "Sampling": released_sampling,
    "Completion": lambda text, token_ids, prompt_token_ids, logprobs, top_logprobs, finish_reason, seed: None,
    "Delta": lambda index, text, token_ids, logprobs, finish_reason, top_logprobs=None: None,
    "Score": lambda token_ids, logprobs, top_logprobs: None,
    "LLM.generate": lambda prompt, B=1, *, sampling=None, **keywords: None,
    "LLM.chat": lambda messages, B=1, *, tools=None, template_kwargs=None, sampling=None, **keywords: None,
    "LLM.stream": lambda prompt, B=1, *, sampling=None, **keywords: None,
    "LLM.score": lambda prompt, top_logprobs=0: None,
    "LLM.logits": lambda prompt: None,
    "LLM.trace": lambda prompt: None,
    "LLM.profile": lambda B=1, context=128: None,
    "LLM.close": lambda: None,
    "Completion.show": lambda: None,
    "Tokenizer.encode": lambda text: None,
    "Tokenizer.decode": lambda ids: None,
    "Trace.plot": lambda layer=None, ax=None: None,
    "Profile.plot": lambda ax=None: None,
    "ops.decode_attention": lambda q, k, v, lengths=None, *, scale=None, kv_cache="f16", format="q8_0": None,
    "ops.dequantize": lambda matrix: None,
    "ops.kernel_source": lambda name: None,
    "ops.matmul": lambda x, matrix, kernel="auto": None,
    "ops.moe": released_moe,
    "ops.prefill_attention": lambda q, k, v, *, scale=None, kv_cache="f16", format="q8_0": None,
    "ops.quantize": lambda matrix, format="q8_0": None,
    "ops.rms_norm": lambda x, norm=None, *, epsilon=1e-06, format="q8_0": None,
    "ops.rope": lambda x, positions=None, *, theta=10000.0, pairing="half": None,
    "ops.round_activations": lambda x, format="q8_0": None,
    "ops.route": lambda x, router, top_k, *, norm=None, epsilon=1e-06, renormalize=True: None,
    "ops.softmax": lambda x: None,
    "ops.swiglu": lambda x, gate, up, *, format="q8_0": None,
    "serve.RayWorker": lambda model=None, **keywords: None,
    "serve.RayWorker.__call__": lambda batch: None,
}
FIELDS = {
    cudarun.Completion: "text token_ids prompt_token_ids logprobs top_logprobs finish_reason seed",
    cudarun.Delta: "index text token_ids logprobs finish_reason top_logprobs",
    cudarun.Score: "token_ids logprobs top_logprobs",
    cudarun.Sampling: "max_tokens temperature top_k top_p min_p repetition_penalty presence_penalty "
    "frequency_penalty logit_bias seed stop stop_token_ids ignore_eos top_logprobs",
    Trace: "token_ids tokens residual experts gates counts",
    Profile: "B context device ceiling step stages experts_touched",
    Stage: "launches seconds bytes",
}
KERNEL_FILES = """
add_norm.cu attention.cuh attention_decode.cu attention_merge.cu attention_prefill.cu attention_results.cuh
attention_staged.cuh common.cuh embed.cu format.cuh format_bf16.cuh format_q8.cuh gemm_split_k.cu
gemm_tiled.cu gemv_dp4a.cu kv_cache.cuh matmul.cuh norm.cuh pack.cu pack_inputs.cu ptx.cuh read_ceiling.cu
rope.cu rope.cuh route.cu router.cu sample.cu sampling.cuh scan_logits.cu scatter.cu softmax.cu split_k.cuh
unpack.cu unpack_inputs.cu
"""


def find(name):
    """Users get a Tokenizer, a Trace or a Profile from a model, so `cudarun` does not export these."""
    first, *rest = name.split(".")
    roots = vars(cudarun) | {"serve": serve, "Tokenizer": Tokenizer, "Trace": Trace, "Profile": Profile}
    return functools.reduce(getattr, rest, roots[first])


@pytest.mark.parametrize("module_name", NAMES)
def test_released_names_are_still_exported(module_name):
    module = importlib.import_module(module_name)
    assert set(NAMES[module_name].split()) <= set(module.__all__) <= set(dir(module))


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_parameters_keep_their_kind_order_and_default(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    present = [p for p in inspect.signature(find(name)).parameters.values() if p.name != "self"]
    kept = [p for p in present if p.name in released]
    assert [(p.name, p.kind, p.default) for p in released.values()] == [
        (p.name, p.kind, p.default) for p in kept
    ]
    positional = [p.name for p in released.values() if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    assert [p.name for p in present[: len(positional)]] == positional
    added = [p for p in present if p.name not in released and p.kind is not Parameter.VAR_KEYWORD]
    assert [p.name for p in added if p.default is Parameter.empty] == []


@pytest.mark.parametrize("result", FIELDS, ids=lambda result: result.__name__)
def test_released_fields_come_first_in_their_order(result):
    released = FIELDS[result].split()
    assert [field.name for field in fields(result)][: len(released)] == released


def test_a_quantized_matrix_keeps_its_fields(device, monkeypatch):
    kernels = call.Kernels(device)
    monkeypatch.setattr(call, "_gpu_kernels", lambda index: kernels)
    matrix = ops.quantize(np.ones((3, 32)))
    assert isinstance(matrix, ops.Quantized)
    assert (matrix.shape, matrix.format) == ((3, 32), "q8_0")
    assert matrix.nbytes >= 3 * 32


def test_errors_keep_their_bases():
    for error in cudarun.CheckpointError, cudarun.DeviceError, cudarun.RequestError:
        assert issubclass(error, cudarun.CudarunError)
    assert issubclass(cudarun.RequestError, ValueError)


def test_kernel_files_keep_their_base_names():
    assert [name for name in KERNEL_FILES.split() if not ops.kernel_source(name).strip()] == []
