"""What a model returns."""

from dataclasses import dataclass
from typing import Literal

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

    def __post_init__(self) -> None:
        self._pieces: list[str] = []  # the text that each token released, for displays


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
