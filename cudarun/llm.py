"""A loaded model."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Generator, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cudarun.checkpoint import Checkpoint
from cudarun.checks import check_integer
from cudarun.engine.engine import Engine
from cudarun.engine.request import Event, Request
from cudarun.engine.worker import Worker, raise_copy
from cudarun.errors import RequestError
from cudarun.explore.model import describe
from cudarun.explore.profile import Profile, run_profile
from cudarun.explore.render import html_table, text_table
from cudarun.explore.tokens import spell
from cudarun.explore.trace import Trace, run_trace
from cudarun.progress import REFRESH_SECONDS, Progress
from cudarun.prompts import Prompt, PromptReader, Prompts, Samplings, split_conversations, split_prompts
from cudarun.protocol import PAGE_TOKENS, Runner, RunnerOptions
from cudarun.results import Completion, Delta, Score
from cudarun.text import Tokenizer

Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model on a device, as `cudarun.load` returns it. Several threads may use it at once.

    A prompt is a string or a list of token ids. `B` is the number of sequences for each prompt.
    Sampling keywords are the fields of `Sampling`, and override those of `sampling`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        runner: Runner,
        options: RunnerOptions,
        prefix_cache: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self._name = checkpoint.name
        self._config = checkpoint.config
        self._options = options
        self._runner = runner
        self._engine = Engine(runner, options.max_batch, prefix_cache)
        self._worker = Worker(self._engine)
        # The worker knows nothing of this object, so dropping the last reference closes it too.
        weakref.finalize(self, self._worker.close)

        context = min(options.max_context, runner.max_pages * PAGE_TOKENS)
        eos_ids = self._config.eos_token_ids | (tokenizer.eos_token_ids if tokenizer else frozenset())
        self._reader = PromptReader(tokenizer, self._config.vocab_size, context, eos_ids)

    def generate(
        self, prompt: Prompts, B: int = 1, *, sampling: Samplings = None, **keywords: Any
    ) -> list[Completion]:
        """Continues a prompt, or each of a list of prompts. The result is flat, prompt by prompt."""
        return self._complete(self._reader.requests(split_prompts(prompt), B, sampling, keywords))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        B: int = 1,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        sampling: Samplings = None,
        **keywords: Any,
    ) -> list[Completion]:
        """As `generate`, for a conversation or a list of them, in the checkpoint's chat template."""
        requests = self._reader.requests(
            split_conversations(messages),
            B,
            sampling,
            keywords,
            encode=lambda conversation: self._reader.chat_ids(conversation, tools, template_kwargs),
        )
        return self._complete(requests)

    def stream(
        self, prompt: Prompts, B: int = 1, *, sampling: Samplings = None, **keywords: Any
    ) -> Generator[Delta, None, None]:
        """As `generate`, token by token. Closing or dropping the iterator ends its sequences."""
        return self._run(self._reader.requests(split_prompts(prompt), B, sampling, keywords, stream=True))

    def score(self, prompt: Prompts, top_logprobs: int = 0) -> list[Score]:
        """The logprob of every token of each prompt, given the tokens before it."""
        keywords = {"max_tokens": 0, "top_logprobs": top_logprobs}
        requests = self._reader.requests(split_prompts(prompt), 1, None, keywords, scored=True)
        self._complete(requests)
        return [request.score for request in requests]

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The raw logits after each token of one prompt: float32 [tokens, vocabulary]."""
        request = self._read_one("logits", prompt)
        try:
            logits = np.empty((len(request.prompt), self._config.vocab_size), np.float32)
        except MemoryError as error:
            raise RequestError(f"the logits do not fit in memory ({error}); use score instead") from None
        request.keep_logits(logits)
        self._complete([request])
        return logits

    def trace(self, prompt: Prompt) -> Trace:
        """The residual stream, experts and gates of one prompt, for every layer and token."""
        return run_trace(
            self._worker, self._config, self.tokenizer, self._read_one("trace", prompt).prompt_ids
        )

    def profile(self, B: int = 1, context: int = 128) -> Profile:
        """Times a decode step of B different sequences of `context` tokens, stage by stage. Needs a GPU."""
        B = check_integer("B", B, 1, self._options.max_batch)
        context = check_integer("context", context, 1, self._reader.context - 1)
        return run_profile(self._worker, self._runner, B, context)

    def close(self) -> None:
        """Frees the device's memory. Calls that are running in other threads fail."""
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return text_table(*describe(self))

    def _repr_html_(self) -> str:
        return html_table(*describe(self))

    def _read_one(self, method: str, prompt: Prompt) -> Request:
        prompts = split_prompts(prompt)
        if len(prompts) != 1:
            raise RequestError(f"{method} takes one prompt, not {len(prompts):,}; call it once for each")
        return self._reader.requests(prompts, 1, None, {"max_tokens": 0})[0]

    def _complete(self, requests: list[Request]) -> list[Completion]:
        for _ in self._run(requests):
            pass
        return [completion for request in requests for completion in request.completions]

    def _run(self, requests: list[Request]) -> Generator[Delta, None, None]:
        """The one path of every call: submits requests, and yields any deltas until all have ended."""
        inbox: SimpleQueue[list[Event]] = SimpleQueue()
        unfinished = OrderedDict.fromkeys(requests)
        progress = Progress(requests)
        try:
            self._worker.submit(requests, inbox.put)
            while unfinished:
                events = []
                with contextlib.suppress(Empty):
                    events = inbox.get(timeout=REFRESH_SECONDS)
                for request, delta in events:
                    if delta:
                        yield delta
                    elif request.error:
                        raise_copy(request.error)
                    else:
                        del unfinished[request]
                        progress.end(request)
                        if not request.stream:  # spelt while the device works on the others
                            for completion in request.completions:
                                completion._spellings = spell(self.tokenizer, completion.token_ids)
                progress.refresh(unfinished)
        finally:
            if unfinished:
                self._worker.abort(list(unfinished))
            progress.close()
