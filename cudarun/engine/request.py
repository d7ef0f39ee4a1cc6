"""A prompt's work, and the state of each of its sequences."""

import os
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from cudarun.engine.experts import ExpertLog
from cudarun.engine.masks import Constraint, Rules
from cudarun.protocol import Ints
from cudarun.results import Completion, Delta, FinishReason, Score, SharedIds
from cudarun.sampling import Sampling, count_rivals, sequence_seed
from cudarun.text import TextStream, Tokenizer
from cudarun.text.thinking import Thinking

# A streamed request's delta, or None: the request has ended, with its results or with `error`.
Event = tuple["Request", Delta | None]
Listener = Callable[[list[Event]], object]
Stripes = dict[int, list[int]]  # the pages of windowed layers, by position // PAGE_TOKENS


@dataclass(eq=False)
class Request:
    """B sequences of one checked prompt. Other threads may read its results once it has ended."""

    prompt_ids: list[int]
    sampling: Sampling
    count: int  # B
    max_tokens: int  # of each sequence: the setting, or what is left of the context
    stop_ids: frozenset[int]
    tokenizer: Tokenizer | None
    index: int = 0  # the prompt's place in its call
    stream: bool = False  # report a Delta for each token
    scored: bool = False  # fill in `score`, which is whole before the first delta
    prompt_array: InitVar[Ints | None] = None  # the ids again, if that saves converting them

    def __post_init__(self, prompt_array: Ints | None) -> None:
        self.prompt: Ints = np.array(self.prompt_ids, np.int32) if prompt_array is None else prompt_array
        self.listener: Listener | None = None
        self.interactive = self.stream  # its own wait matters more than the throughput of all
        self.error: BaseException | None = None
        self.score = Score(self.prompt_ids, [], [] if count_rivals(self.sampling) else None)
        self.logits: NDArray[np.float32] | None = None
        self.targets: Ints = self.prompt[1:] if self.scored else self.prompt[:0]  # by position
        self.first_target = 0  # the rows before it are those of a context that other requests share
        self.targets_submitted = 0
        self.prefilled = 0
        self.cached_tokens: int | None = None  # of the prompt, found in the cache when it was first admitted
        self.rules: Rules | None = None
        self.prediction: Ints | None = None  # the caller's guess at the output
        self.experts: ExpertLog | None = None
        self.salt = os.urandom(16)  # sets its pages apart when the prefix cache is off
        self.unfinished = {index: Sequence(self, index) for index in range(self.count)}
        self.finished: dict[int, Completion] = {}  # by the sequence's index, as `unfinished` is

    def constrain(self, rules: Rules, thinking: Thinking | None) -> None:
        """Restricts the tokens that its sequences draw. Only before it is submitted."""
        self.rules = rules
        for sequence in self.unfinished.values():
            sequence.constraint = Constraint(rules, thinking, sequence.token_ids)

    def score_after(self, context: "Request") -> None:
        """Scores only what follows the context's tokens, with which its prompt begins."""
        self.first_target = self.targets_submitted = len(context.prompt) - 1
        self.score.token_ids = self.prompt_ids[len(context.prompt) :]
        self.salt = context.salt

    def is_akin_to(self, other: "Request") -> bool:
        """Whether their sequences can be forked from each other: it is the same, or has the same context."""
        return self.salt == other.salt

    def keep_logits(self, logits: NDArray[np.float32]) -> None:
        """Has the engine fill in [prompt tokens, vocabulary]. Only for a request that generates nothing."""
        self.logits = logits
        self.targets = self.prompt  # every row needs a target, and any will do

    @cached_property
    def shared_ids(self) -> SharedIds:
        return SharedIds(self.prompt_ids)

    @property
    def completions(self) -> list[Completion]:
        return [self.finished[index] for index in range(self.count)]

    @property
    def work(self) -> int:
        """The most tokens that this request can read and write."""
        return len(self.prompt) + self.count * self.max_tokens

    @property
    def progress(self) -> int:
        """How much of `work` is behind it. Any thread may ask."""
        ahead = sum(self.max_tokens - len(sequence.token_ids) for sequence in list(self.unfinished.values()))
        return self.prefilled + self.count * self.max_tokens - ahead


class Sequence:
    """One continuation of a prompt: its output so far, and its place on the runner."""

    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = index
        self.seed = sequence_seed(request.sampling.seed, index)
        self.ended = False
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] | None = [] if count_rivals(request.sampling) else None
        self.finish_reason: FinishReason | None = None
        self.constraint: Constraint | None = None
        self._pieces: list[str] = []
        self._text: TextStream | None = None

        # The scheduler's state. It counts submitted steps as done, and so runs ahead of the output.
        self.slot = -1
        self.pages: list[int] = []
        self.stripes: Stripes = {}  # in order and without a gap, from the start of its window
        self.state: list[int] = []  # the pages of its recurrent state
        self.page_keys: list[bytes] = []  # of its first pages, as far as they have been needed
        self.position = 0  # of its next row
        self.samples_left = request.max_tokens

    @property
    def scores_prompt(self) -> bool:
        return self.index == 0 and len(self.request.targets) > 0

    @property
    def sample_in_flight(self) -> bool:
        return len(self.token_ids) + self.samples_left < self.request.max_tokens

    def tokens(self) -> Ints:
        """The prompt, and the output that has come back."""
        if not self.token_ids:
            return self.request.prompt
        return np.concatenate([self.request.prompt, np.array(self.token_ids, np.int32)])

    def append(self, token: int, logprob: float) -> None:
        """Takes a sampled token, which may finish the sequence."""
        request, text = self.request, self._text
        if text is None:
            stop, skip_special_tokens = request.sampling.stop, request.sampling.skip_special_tokens
            text = self._text = TextStream(request.tokenizer, request.prompt_ids, stop, skip_special_tokens)
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in request.stop_ids:
            self._pieces.append(text.flush())
            self.finish("stop")
            return
        self._pieces.append(text.push(token))
        if text.stopped:
            self.finish("stop")
        elif len(self.token_ids) == request.max_tokens:
            self._pieces[-1] += text.flush()
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason, log = reason, self.request.experts
        self.request.finished[self.index] = Completion(
            text="".join(self._pieces),
            token_ids=self.token_ids,
            prompt_token_ids=cast(list[int], self.request.shared_ids),
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            finish_reason=reason,
            seed=self.seed,
            experts=log.between(self.index, 0, len(self.token_ids)) if log else None,
        )

    def delta(self) -> Delta:
        """The newest token, if there is any."""
        log = self.request.experts
        return Delta(
            index=self.request.index * self.request.count + self.index,
            text=self._pieces[-1] if self._pieces else "",
            token_ids=self.token_ids[-1:],
            logprobs=self.logprobs[-1:],
            finish_reason=self.finish_reason,
            top_logprobs=None if self.top_logprobs is None else self.top_logprobs[-1:],
            experts=log.between(self.index, len(self.token_ids) - 1, len(self.token_ids)) if log else None,
        )
