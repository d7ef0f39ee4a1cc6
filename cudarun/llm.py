"""The public face of a loaded model."""

import functools
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cudarun.continuations import read_continuations
from cudarun.display.tables import html_table, text_table
from cudarun.engine.engine import Engine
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
from cudarun.text.calls.tools import ToolUse, check_room_for_calls, read_tool_use
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import Parts
from cudarun.updating import Pairs, update_weights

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
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sampling: Samplings = None,
        **keywords: Any,
    ) -> list[Completion]:
        """As `generate`, for a conversation or a list of them, in the checkpoint's chat template.

        `tool_choice` is "auto", "none", "required" or a tool's name. Each reply is also split into its
        `content`, `reasoning` and `tool_calls`.

        With `continue_final_message`, the model goes on with the last message and begins no new turn.
        """
        reader = self._session.reader
        tools = None if tool_choice == "none" else tools
        use = read_tool_use(self.tokenizer, tools, tool_choice, parallel_tool_calls)
        encode = functools.partial(
            reader.chat_ids,
            tools=tools,
            template_kwargs=template_kwargs,
            continue_final_message=continue_final_message,
            refuse_ignored_tools=False,
        )
        conversations = split_conversations(messages)
        requests = reader.requests(conversations, B, sampling, keywords, encode=encode, tool_use=use)
        for request in requests if tools else ():
            check_room_for_calls(request.sampling, use)
        completions = self._session.complete(requests)
        for request in requests:
            _split_replies(request, use)
        return completions

    @checking_keywords(*KEYWORDS)
    def stream(
        self, prompt: Prompts, B: int = 1, *, sampling: Samplings = None, **keywords: Any
    ) -> Generator[Delta, None, None]:
        """As `generate`, token by token. Closing or dropping the iterator ends its sequences."""
        requests = self._session.reader.requests(split_prompts(prompt), B, sampling, keywords, stream=True)
        return self._session.run(requests)

    @checking_keywords()
    def score(
        self,
        prompt: Prompts,
        top_logprobs: int = 0,
        *,
        continuations: Prompts | None = None,
        logprob_token_ids: Collection[int] = (),
    ) -> list[Score]:
        """The logprob of every token of each prompt, given the tokens before it.

        With `continuations`, the one prompt is their context, which is computed once. There is then a Score
        for each continuation, with a logprob for each of its own tokens.
        """
        reader = self._session.reader
        keywords = {"max_tokens": 0, "top_logprobs": top_logprobs, "logprob_token_ids": logprob_token_ids}
        if continuations is None:
            requests = reader.requests(split_prompts(prompt), 1, None, keywords, scored=True)
        else:
            context = self._read_one("score with continuations", prompt, keywords)
            requests = read_continuations(reader, context, continuations)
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

    @checking_keywords()
    def update_weights(self, pairs: Pairs) -> None:
        """Replaces some or all tensors, once the calls before it have ended, and forgets every prefix.

        `pairs` maps transformers' names to NumPy arrays or DLPack tensors, or yields (name, tensor).
        A list or a mapping is checked before anything changes. If an iterator fails midway, the model
        refuses to run until an update completes.
        """
        update_weights(self._session, pairs)

    def free_cache(self) -> None:
        """Gives back the KV cache's memory, once the calls before it have ended. It grows again on demand."""
        self._session.worker.call(Engine.free_cache)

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

    def _read_one(self, method: str, prompt: Prompts, keywords: Mapping[str, Any] | None = None) -> Request:
        prompts = split_prompts(prompt)
        if len(prompts) != 1:
            raise RequestError(f"{method} takes one prompt, not {len(prompts):,}; call it once for each")
        return self._session.reader.requests(prompts, 1, None, keywords or {"max_tokens": 0})[0]


def _split_replies(request: Request, use: ToolUse | None) -> None:
    assert request.tokenizer is not None
    form = find_reply_format(request.tokenizer, request.prompt_ids, request.sampling.skip_special_tokens, use)
    for out in request.completions if form.may_split else ():
        parts = Parts.joined(list(form.parse(out.token_ids, out.text, out.finish_reason == "length")))
        out.content, out.reasoning, out.tool_calls = parts.content, parts.reasoning or None, parts.calls


def session_of(llm: LLM) -> Session:
    """The way behind a model's public face, for the server, batch files, benchmarks and tests."""
    return llm._session
