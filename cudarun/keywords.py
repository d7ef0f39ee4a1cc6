"""Refuses unknown keywords, and suggests the one that was meant."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

from cudarun.checks import brief
from cudarun.errors import UnknownKeywordError

# What other runtimes call the same setting.
_SYNONYMS = {
    "B": ("n", "num_return_sequences"),
    "choices": ("choice", "guided_choice"),
    "gpu_memory_fraction": ("gpu_memory_utilization",),
    "grammar": ("guided_grammar",),
    "json_schema": ("schema", "guided_json", "response_format"),
    "kv_cache": ("kv_cache_dtype",),
    "max_batch": ("max_num_seqs", "max_batch_size"),
    "max_context": ("max_model_len", "n_ctx", "num_ctx", "context_length"),
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "model": ("model_path", "pretrained_model_name_or_path"),
    "prefix_cache": ("enable_prefix_caching",),
    "regex": ("guided_regex",),
    "repetition_penalty": ("repeat_penalty",),
    "sampling": ("sampling_params",),
    "stop": ("stop_sequences", "stop_strings"),
    "temperature": ("temp",),
    "template_kwargs": ("chat_template_kwargs",),
}
# A slip of one letter in a long name is this similar. num_tokens and max_tokens, at 0.8, are not.
_TYPO_SIMILARITY = 0.88

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            meant = [word for word in known if name.lower() in (word.lower(), *_SYNONYMS.get(word, ()))]
            meant += difflib.get_close_matches(name[:64], known, n=1, cutoff=_TYPO_SIMILARITY)
            cure = f"did you mean {meant[0]!r}?" if meant else f"the keywords are {', '.join(known)}"
            raise UnknownKeywordError(f"unknown keyword {brief(name)}; {cure}")


def checking_keywords(
    *extra: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Has a public function check its keywords. `extra` are those that it takes as `**keywords`."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "self"] + list(extra)

        @functools.wraps(function)
        def checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            check_keywords(keywords, known)
            return function(*arguments, **keywords)

        return checked

    return decorate
