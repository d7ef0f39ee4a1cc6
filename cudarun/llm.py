"""The public face of a loaded model."""

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cudarun.display.tables import html_table, text_table
from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.explore.describe import describe
from cudarun.explore.profile import Profile, run_profile
from cudarun.explore.trace import Trace, run_trace
from cudarun.keywords import checking_keywords
from cudarun.prompts import Prompt, Prompts, Samplings, split_conversations, split_prompts
from cudarun.results import Completion, Delta, Score
from cudarun.sampling import KEYWORDS
from cudarun.session import Session

Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model on a device, as `cudarun.load` returns it. Several threads may use it at once.

    A prompt is a string or a list of token ids. `B` is the number of sequences for each prompt.
    Sampling keywords are the fields of `Sampling`, and override those of `sampling`.
    """

    def __init__(self, session: Session) -> None:
        self.tokenizer = session.tokenizer
        self._session = session

    @checking_keywords(*KEYWORDS)
    def generate(
        self, prompt: Prompts, B: int = 1, *, sampling: Samplings = None, **keywords: Any
    ) -> list[Completion]:
        """Continues a prompt, or each of a list of prompts. The result is flat, prompt by prompt."""
        requests = self._session.reader.requests(split_prompts(prompt), B, sampling, keywords)
        return self._session.complete(requests)

    @checking_keywords(*KEYWORDS)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        B: int = 1,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sampling: Samplings = None,
        **keywords: Any,
    ) -> list[Completion]:
        """As `generate`, for a conversation or a list of them, in the checkpoint's chat template.

        With `continue_final_message`, the model goes on with the last message and begins no new turn.
        """
        reader = self._session.reader
        encode = functools.partial(
            reader.chat_ids,
            tools=tools,
            template_kwargs=template_kwargs,
            continue_final_message=continue_final_message,
            refuse_ignored_tools=False,
        )
        requests = reader.requests(split_conversations(messages), B, sampling, keywords, encode=encode)
        return self._session.complete(requests)

    @checking_keywords(*KEYWORDS)
    def stream(
        self, prompt: Prompts, B: int = 1, *, sampling: Samplings = None, **keywords: Any
    ) -> Generator[Delta, None, None]:
        """As `generate`, token by token. Closing or dropping the iterator ends its sequences."""
        requests = self._session.reader.requests(split_prompts(prompt), B, sampling, keywords, stream=True)
        return self._session.run(requests)

    @checking_keywords()
    def score(self, prompt: Prompts, top_logprobs: int = 0) -> list[Score]:
        """The logprob of every token of each prompt, given the tokens before it."""
        keywords = {"max_tokens": 0, "top_logprobs": top_logprobs}
        requests = self._session.reader.requests(split_prompts(prompt), 1, None, keywords, scored=True)
        self._session.complete(requests)
        return [request.score for request in requests]

    @checking_keywords()
    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The raw logits after each token of one prompt: float32 [tokens, vocabulary]."""
        request = self._read_one("logits", prompt)
        try:
            logits = np.empty((len(request.prompt), self._session.config.vocab_size), np.float32)
        except MemoryError as error:
            raise RequestError(f"the logits do not fit in memory ({error}); use score instead") from None
        request.keep_logits(logits)
        self._session.complete([request])
        return logits

    @checking_keywords()
    def trace(self, prompt: Prompt) -> Trace:
        """The residual stream, experts and gates of one prompt, for every layer and token."""
        return run_trace(self._session, self._read_one("trace", prompt).prompt_ids)

    @checking_keywords()
    def profile(self, B: int = 1, context: int = 128) -> Profile:
        """Times a decode step of B different sequences of `context` tokens, stage by stage. Needs a GPU."""
        return run_profile(self._session, B, context)

    def close(self) -> None:
        """Frees the device's memory. Calls that are running in other threads fail."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return text_table(*describe(self._session))

    def _repr_html_(self) -> str:
        return html_table(*describe(self._session))

    def _read_one(self, method: str, prompt: Prompt) -> Request:
        prompts = split_prompts(prompt)
        if len(prompts) != 1:
            raise RequestError(f"{method} takes one prompt, not {len(prompts):,}; call it once for each")
        return self._session.reader.requests(prompts, 1, None, {"max_tokens": 0})[0]


def session_of(llm: LLM) -> Session:
    """The way behind a model's public face, for the server, batch files, benchmarks and tests."""
    return llm._session
