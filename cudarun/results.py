"""What a model returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from cudarun.display.tokens import shaded_html, shaded_text
from cudarun.text.reply_parts import ToolCall

FinishReason = Literal["stop", "length"]


class SharedIds(tuple[int, ...]):
    """A prompt's token ids, which all its completions hold until they are asked for them."""


class _CopiedWhenRead:
    """A field that turns SharedIds into a list of the completion's own, which the caller may change."""

    def __get__(self, completion: object, owner: type) -> Any:
        if completion is None:
            return self
        fields = vars(completion)
        if isinstance(fields["prompt_token_ids"], SharedIds):
            fields["prompt_token_ids"] = list(fields["prompt_token_ids"])
        return fields["prompt_token_ids"]

    def __set__(self, completion: object, ids: Sequence[int]) -> None:
        vars(completion)["prompt_token_ids"] = ids


@dataclass
class Completion:
    """One generated sequence. A closing EOS or stop string is in `token_ids`, not in `text`."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    logprobs: list[float]  # one per token, from the raw logits
    top_logprobs: list[dict[int, float]] | None  # one {token id: logprob} per token, the best first
    finish_reason: FinishReason
    seed: int  # with B=1, reproduces this sequence
    # The parts of a reply to `chat`. Any other text is all content.
    content: str = field(default="", repr=False)
    reasoning: str | None = field(default=None, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False)
    # With return_experts: [tokens, layers, top_k], for the prompt and all of the output but its last token.
    experts: NDArray[np.int16] | None = field(default=None, repr=False, compare=False)

    # Each token's bytes, for display. It has no annotation, so that it is not a field.
    _decoded_tokens = cast(Sequence[bytes], ())

    def __post_init__(self) -> None:
        if not (self.content or self.reasoning is not None or self.tool_calls):
            self.content = self.text

    def show(self) -> None:
        """Prints the tokens, the less likely ones on a darker shade."""
        print(shaded_text(self._decoded_tokens, self.logprobs) or repr(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(shaded_text(self._decoded_tokens, self.logprobs) or repr(self))

    def _repr_html_(self) -> str | None:
        return shaded_html(self._decoded_tokens, self.logprobs) if self._decoded_tokens else None


# Set outside the class, where `dataclass` would take it for a default value.
Completion.prompt_token_ids = cast(list[int], _CopiedWhenRead())


def set_decoded_tokens(completion: Completion, tokens: Sequence[bytes]) -> None:
    """Lets a completion show its tokens without keeping the tokenizer alive."""
    completion._decoded_tokens = tokens


@dataclass
class Delta:
    """What a streamed sequence gained with one token. Its last delta has a `finish_reason`."""

    index: int  # the sequence's place in the list that `generate` would return
    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    top_logprobs: list[dict[int, float]] | None = None
    # The next rows of the completion's. The first delta has the prompt's.
    experts: NDArray[np.int16] | None = field(default=None, repr=False, compare=False)


@dataclass
class Score:
    """A prompt's tokens, and the logprobs of all but the first. A continuation has one for each token."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
