"""Turns OpenAI's `reasoning_effort` into the variables of a chat template."""

from typing import Any

from cudarun.checks import check_choice
from cudarun.errors import RequestError
from cudarun.text import harmony
from cudarun.text.thinking import find_thinking
from cudarun.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")

_LEVEL, _SWITCH = "reasoning_effort", "enable_thinking"


def with_effort(tokenizer: Tokenizer | None, effort: object, template_kwargs: Any) -> Any:
    """The template's variables. A template without levels only learns whether the model is to think."""
    if effort is None or tokenizer is None or not isinstance(template_kwargs, dict | None):
        return template_kwargs
    thinks = check_choice(_LEVEL, effort, EFFORTS) != "none"
    if harmony.marker_ids(tokenizer) and effort not in harmony.EFFORTS:
        raise RequestError(
            f"{_LEVEL}={effort!r} cannot be honoured; this model knows {', '.join(harmony.EFFORTS)}"
        )
    wanted = {_LEVEL: effort, _SWITCH: thinks}
    variables = {name: value for name, value in wanted.items() if tokenizer._template.mentions(name)}
    if not variables and thinks != _always_thinks(tokenizer):
        cause = "this model does not reason" if thinks else "this model's chat template cannot turn that off"
        raise RequestError(f"{_LEVEL}={effort!r} cannot be honoured, because {cause}; leave it out")
    given = template_kwargs or {}
    for name, value in variables.items():
        if given.get(name, value) != value:
            raise RequestError(f"{_LEVEL}={effort!r} contradicts the template's {name}; give only one")
    return given | variables


def _always_thinks(tokenizer: Tokenizer) -> bool:
    """Models that never think may share a vocabulary with those that do, so the template must agree."""
    thinking = find_thinking(tokenizer, ())
    if thinking is None:
        return False
    return tokenizer._template.mentions(str(tokenizer._backend.id_to_token(thinking.close_id)))
