"""Puts a checkpoint on a device."""

import functools
import inspect
import os
import re
import threading
import warnings
from typing import TYPE_CHECKING, Any

from cudarun.checkpoint import Checkpoint, open_checkpoint
from cudarun.checkpoint.adapter import with_adapter
from cudarun.checkpoint.adapter_files import open_adapter
from cudarun.checks import brief, check_choice, check_flag, check_integer, check_number
from cudarun.cpu.runner import CpuRunner
from cudarun.cuda.driver.device import Device
from cudarun.cuda.driver.libraries import keeping_current_gpu
from cudarun.display.ipython import release_shown
from cudarun.errors import DeviceError, RequestError
from cudarun.keywords import check_keywords, checking_keywords
from cudarun.llm import LLM, session_of
from cudarun.model.formats import CACHE_FORMATS, WEIGHT_FORMATS
from cudarun.progress import show_loading
from cudarun.prompts import Prompts
from cudarun.protocol import RunnerOptions
from cudarun.results import Completion
from cudarun.sampling import KEYWORDS, Sampling, with_keywords
from cudarun.session import Session
from cudarun.text import load_tokenizer

if TYPE_CHECKING:
    from cudarun.cuda.runner import CudaRunner

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_CHOICES = ("auto", *WEIGHT_FORMATS)
MAX_BATCH = 1024
_CALLER = 4  # the stack level of whoever called `load`, through its decorators

Path = str | os.PathLike[str]

_last_model: dict[Path, LLM] = {}  # what `generate` keeps loaded
_last_model_lock = threading.Lock()


@checking_keywords()
@keeping_current_gpu()
def load(
    model: Path | None = None,
    *,
    device: str = "auto",
    weights: str = "auto",
    kv_cache: str = "f16",
    max_context: int | None = None,
    max_batch: int = 256,
    gpu_memory_fraction: float = 0.9,
    prefix_cache: bool = True,
    revision: str | None = None,
    random_weights: bool = False,
    kernel_dir: Path | None = None,
    adapter: Path | None = None,
    speculate: bool = True,
) -> LLM:
    """Loads a Hub id, a folder, a .gguf file or "owner/repo/file.gguf"; with none, the default model.

    `device` is "auto", "cuda", "cuda:N" or "cpu". Only "auto" falls back to the CPU, with a warning.
    `adapter` is the folder or the Hub id of a PEFT LoRA adapter, which is merged before quantising.
    """
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise RequestError(f"device must be 'auto', 'cuda', 'cuda:N' or 'cpu', not {brief(device)}")
    if revision is not None and not isinstance(revision, str):
        raise RequestError(f"revision must be a branch, tag or commit, as a string, not {brief(revision)}")
    if adapter is not None and not isinstance(adapter, str | os.PathLike):
        raise RequestError(f"adapter must be a Hub id or a path, not {brief(adapter)}")
    if max_context is not None:
        max_context = check_integer("max_context", max_context, 1, 2**31 - 1)
    prefix_cache = check_flag("prefix_cache", prefix_cache)
    speculate = check_flag("speculate", speculate)
    random_weights = check_flag("random_weights", random_weights)
    weights = check_choice("weights", weights, WEIGHT_CHOICES)
    settings: dict[str, Any] = {
        "kv_cache": check_choice("kv_cache", kv_cache, CACHE_FORMATS),
        "max_batch": check_integer("max_batch", max_batch, 1, MAX_BATCH),
        "gpu_memory_fraction": check_number("gpu_memory_fraction", gpu_memory_fraction, 0, 1, above=True),
        "kernel_dir": check_kernel_dir(kernel_dir),
    }

    release_shown(LLM)
    # A missing GPU should not cost a download first.
    gpu, no_gpu = _open_gpu(device)
    if no_gpu:
        _warn_once(f"running on the CPU, slowly (device='cpu' hides this): {no_gpu}")
    if gpu is None and kernel_dir is not None:
        warnings.warn(
            "kernel_dir has no effect on the CPU, which runs no kernels; use device='cuda'",
            stacklevel=_CALLER,
        )
    lora = None if adapter is None else open_adapter(adapter)  # a bad one should not cost a download either
    checkpoint = open_checkpoint(
        model_name(model), revision=revision, random_weights=random_weights, before_download=load_tokenizer
    )
    if lora:
        checkpoint = with_adapter(checkpoint, lora)
    config = checkpoint.config
    if max_context and max_context > config.max_context:
        raise RequestError(f"max_context={max_context} is above this model's limit of {config.max_context}")
    tokenizer = load_tokenizer(checkpoint)
    options = RunnerOptions(
        max_context=max_context or config.max_context,
        sampled_vocab=min(config.vocab_size, tokenizer.vocab_size) if tokenizer else config.vocab_size,
        **(automatic_formats(checkpoint) if weights == "auto" else {"weights": weights}),
        **settings,
    )
    runner = _make_runner(checkpoint, options, gpu)
    session = Session(checkpoint, tokenizer, runner, options, prefix_cache, speculate=speculate)
    if checkpoint.converted - options.stored.keys():
        warnings.warn(
            f"{checkpoint.name} has quantised tensors that are converted to {options.weights}, so its "
            f"weights take {runner.weight_bytes / 1e9:.2f} GB of {'GPU' if gpu else 'host'} memory",
            stacklevel=_CALLER,
        )
    if max_context and session.context < max_context:
        warnings.warn(
            f"the KV cache has room for {session.context:,} tokens, so max_context is that and not "
            f"{max_context:,}; on a GPU, a higher gpu_memory_fraction or kv_cache='int8' gives more",
            stacklevel=_CALLER,
        )
    return LLM(session)


def generate(prompt: Prompts, B: int = 1, *, model: Path | None = None, **keywords: Any) -> list[Completion]:
    """`LLM.generate` on the default model, or on `model`. The last model used stays loaded."""
    if misplaced := keywords.keys() & inspect.signature(load).parameters.keys():
        key = min(misplaced)
        raise RequestError(f"{key} is a keyword of load; use cudarun.load(model, {key}=...).generate(...)")
    # A mistyped keyword should not cost a download first.
    check_keywords(keywords, ["B", "model", "sampling", *KEYWORDS])
    with_keywords(Sampling(), {key: value for key, value in keywords.items() if key != "sampling"})
    with _last_model_lock:
        name = model_name(model)
        if name not in _last_model or session_of(_last_model[name]).engine.failure:
            _last_model.clear()  # frees the old model first, so that the two need not fit together
            _last_model[name] = load(name)
        llm = _last_model[name]
    return llm.generate(prompt, B, **keywords)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=_CALLER + 1)


def model_name(model: Path | None) -> Path:
    """The model that was asked for, or the default one."""
    if model is None:
        return os.environ.get("CUDARUN_MODEL") or DEFAULT_MODEL
    if not isinstance(model, str | os.PathLike):
        raise RequestError(f"model must be a Hub id or a path, not {brief(model)}")
    return model


def automatic_formats(checkpoint: Checkpoint) -> dict[str, Any]:
    """What "auto" makes of RunnerOptions. A quantised GGUF keeps what it can, and Q8_0 takes the rest."""
    weights = "q8_0" if checkpoint.is_quantized_gguf else "int8"
    return {"weights": weights, "stored": checkpoint.stored_formats}  # such as gpt-oss's MXFP4


def check_kernel_dir(folder: Path | None) -> str | None:
    """Returns the folder's absolute path."""
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(os.path.expanduser(folder)):
        raise RequestError(f"kernel_dir must be a folder that exists, not {folder!r}")
    return os.path.abspath(os.path.expanduser(folder))


def _open_gpu(device: str) -> tuple[Device | None, str | None]:
    """The GPU, or for "auto" the reason that there is none."""
    if device == "cpu":
        return None, None
    from cudarun.cuda.driver.gpu import Gpu

    try:
        return Gpu(int(device.partition(":")[2] or 0)), None
    except DeviceError as error:
        if device != "auto":
            raise
        return None, str(error)


def _make_runner(
    checkpoint: Checkpoint, options: RunnerOptions, gpu: Device | None
) -> "CpuRunner | CudaRunner":
    if gpu is None:
        return CpuRunner(checkpoint, options)
    from cudarun.cuda.runner import CudaRunner

    return CudaRunner(checkpoint, options, gpu, progress=show_loading)
