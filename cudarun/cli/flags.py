"""The keywords of `load` and `Sampling` as command-line flags."""

import inspect
import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

from cudarun.loading import DEFAULT_MODEL, WEIGHT_CHOICES, load
from cudarun.model.formats import CACHE_FORMATS
from cudarun.sampling import Sampling

# For each keyword: its help text, and the settings that argparse reads it with.
Flags = dict[str, tuple[str, dict[str, Any]]]


def _json(text: str) -> Any:
    return json.loads(text)


_json.__name__ = "JSON"  # what argparse calls a value that does not parse

_INTEGER = {"type": int, "metavar": "N"}
_NUMBER = {"type": float, "metavar": "X"}
_TOKEN_IDS = {**_INTEGER, "action": "extend", "nargs": "+"}
_SWITCH = {"action": "store_true"}
JSON_VALUE: dict[str, Any] = {"type": _json, "metavar": "JSON"}

_LOAD: Flags = {
    "model": (f"Hub id, folder or .gguf file (default: $CUDARUN_MODEL, or {DEFAULT_MODEL})", {}),
    "device": ("auto, cuda, cuda:N or cpu", {}),
    "weights": ("format of the weights", {"choices": WEIGHT_CHOICES}),
    "kv_cache": ("format of the KV cache", {"choices": CACHE_FORMATS}),
    "max_context": ("tokens in a sequence, with its prompt (default: the most that fits)", _INTEGER),
    "max_batch": ("sequences that run at once", _INTEGER),
    "gpu_memory_fraction": ("share of the GPU's memory that the model may grow to", _NUMBER),
    "prefix_cache": ("reuse prompts' prefixes across requests", {"action": BooleanOptionalAction}),
    "revision": ("branch, tag or commit on the Hub", {}),
    "random_weights": ("draw the weights, reading only config.json", _SWITCH),
    "kernel_dir": ("folder whose files replace the shipped kernels", {}),
    "adapter": ("folder or Hub id of a PEFT LoRA adapter to merge", {}),
    "speculate": (
        "draft tokens and check them, which changes no bit on a GPU",
        {"action": BooleanOptionalAction},
    ),
}
_SAMPLING: Flags = {
    "max_tokens": ("most tokens to generate", _INTEGER),
    "temperature": ("0, the default, is greedy", _NUMBER),
    "top_k": ("keep this many of the best tokens", _INTEGER),
    "top_p": ("keep the best tokens up to this probability mass", _NUMBER),
    "min_p": ("keep tokens with this share of the best one's probability", _NUMBER),
    "repetition_penalty": ("scales down tokens of the prompt and the output", _NUMBER),
    "presence_penalty": ("subtracted from tokens of the output, once", _NUMBER),
    "frequency_penalty": ("subtracted from tokens of the output, for each use", _NUMBER),
    "logit_bias": ("added to logits by token id, as in '{\"50\": -100}'", JSON_VALUE),
    "seed": ("makes sampling repeatable", _INTEGER),
    "stop": ("end at this string; may be repeated", {"action": "append", "metavar": "TEXT"}),
    "stop_token_ids": ("end at any of these tokens", _TOKEN_IDS),
    "ignore_eos": ("go on past the end-of-sequence token", _SWITCH),
    "top_logprobs": ("report this many of the best tokens at each step", _INTEGER),
    "skip_special_tokens": ("leave special tokens out of the text", {"action": BooleanOptionalAction}),
    "min_tokens": ("draw no end-of-sequence or stop token before this many", _INTEGER),
    "json_schema": ("answer with JSON that this schema accepts", JSON_VALUE),
    "regex": ("answer with text that this matches in full", {"metavar": "PATTERN"}),
    "choices": ("answer with one of these", {"action": "extend", "nargs": "+", "metavar": "TEXT"}),
    "grammar": ("answer in this grammar, in Lark's syntax", {"metavar": "LARK"}),
    "prediction": ("a guess at the output, which changes only the speed", {"metavar": "TEXT"}),
    "logprob_token_ids": ("report these tokens' logprobs at each step", _TOKEN_IDS),
    "return_experts": ("report the experts that each token chose", _SWITCH),
}


def add_load_flags(parser: ArgumentParser) -> None:
    _add(parser, "model", _LOAD, load)


def add_sampling_flags(parser: ArgumentParser) -> None:
    _add(parser, "sampling", _SAMPLING, Sampling)


def load_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `load` that were given."""
    return {name: value for name, value in vars(arguments).items() if name in _LOAD}


def sampling_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `Sampling` that were given."""
    return {name: value for name, value in vars(arguments).items() if name in _SAMPLING}


def neutral_values() -> dict[str, list[object]]:
    """For the flags that have any, the values that mean the same as leaving the flag out."""
    parameters = {**inspect.signature(load).parameters, **inspect.signature(Sampling).parameters}
    values: dict[str, list[object]] = {
        name: [parameter.default]
        for name, parameter in parameters.items()
        if type(parameter.default) in (int, float, str)
    }
    return values | {
        "top_k": [0, -1],
        "logit_bias": [None, {}],
        "revision": ["main"],
        "skip_special_tokens": [True],
    }


def _add(parser: ArgumentParser, title: str, flags: Flags, function: Callable[..., object]) -> None:
    group = parser.add_argument_group(title)
    for name, parameter in inspect.signature(function).parameters.items():
        text, settings = flags[name]
        names = ["-m", "--model"] if name == "model" else ["--" + name.replace("_", "-")]
        text += f" (default: {parameter.default})" if parameter.default else ""
        group.add_argument(*names, default=SUPPRESS, help=text, **settings)
