"""What a model returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from cudarun.display.tokens import shaded_html, shaded_text

FinishReason = Literal["stop", "length"]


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

    # Each token's bytes, for display. It has no annotation, so that it is not a field.
    _decoded_tokens = cast(Sequence[bytes], ())

    def show(self) -> None:
        """Prints the tokens, the less likely ones on a darker shade."""
        print(shaded_text(self._decoded_tokens, self.logprobs) or repr(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(shaded_text(self._decoded_tokens, self.logprobs) or repr(self))

    def _repr_html_(self) -> str | None:
        return shaded_html(self._decoded_tokens, self.logprobs) if self._decoded_tokens else None


def set_decoded_tokens(completion: Completion, tokens: Sequence[bytes]) -> None:
    """Lets a completion show its tokens without keeping the tokenizer alive."""
    completion._decoded_tokens = tokens


@dataclass
class Delta:
    """What a streamed sequence gained in one step. Its last delta has a `finish_reason`."""

    index: int  # the sequence's place in the list that `generate` would return
    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None
    top_logprobs: list[dict[int, float]] | None = None


@dataclass
class Score:
    """A prompt's tokens, and the logprobs of all but the first."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
