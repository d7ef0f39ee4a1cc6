"""Turns a call's arguments into checked requests, before any of it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudarun.checks import brief, check_integer, unwrap
from cudarun.engine.experts import ExpertLog
from cudarun.engine.masks import Rules
from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.protocol import Ints
from cudarun.sampling import Sampling, with_keywords
from cudarun.text import Tokenizer, encode_chat
from cudarun.text.calls.grammar import compile_with_calls
from cudarun.text.calls.tools import ToolUse
from cudarun.text.continuation import encode_continuation
from cudarun.text.grammar import GrammarCompiler
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.thinking import find_thinking

Prompt = str | Sequence[int] | NDArray[np.integer[Any]]
Prompts = Prompt | Sequence[Prompt]
Samplings = Sampling | Sequence[Sampling] | None

MAX_B = 65_536
MAX_SEQUENCES_PER_CALL = 2**20
MAX_CHARACTERS_PER_TOKEN = 64  # a text longer than this times the context is refused before tokenising

# Tokenising takes over 100 bytes of memory a token, so a very long text is first counted in pieces.
_PIECE_CHARACTERS = 1 << 14
_TOKENS_PER_CUT = 64  # far more than a cut through a word or a marker adds, with the next piece's BOS
_UNCOUNTED_CHARACTERS_PER_TOKEN = 2  # times the context: a shorter text is tokenised at once


def split_prompts(prompt: object) -> Sequence[Any]:
    """A prompt or a list of prompts, as a list of prompts."""
    items = _as_list(prompt)
    return [prompt] if items is None or (items and isinstance(items[0], Number)) else items


def split_conversations(messages: object) -> Sequence[Any]:
    """A list of messages or a list of such lists, as the latter."""
    items = _as_list(messages)
    return [messages] if items is None or (items and isinstance(items[0], Mapping)) else items


def _as_list(value: object) -> Sequence[Any] | None:
    value = unwrap(value)
    return value if isinstance(value, list | tuple | range) else None


class _Prepared(NamedTuple):
    """What one `Sampling` comes to for this model."""

    stop_ids: frozenset[int]
    rules: Rules | None
    prediction: Ints | None


@dataclass(frozen=True)
class PromptReader:
    """Checks prompts and settings against one loaded model's vocabulary and context."""

    tokenizer: Tokenizer | None
    vocab_size: int
    context: int
    eos_ids: frozenset[int]
    routing_shape: tuple[int, int] = (0, 0)  # with a zero, the model has no experts

    def requests(
        self,
        prompts: Sequence[Any],
        B: int,
        sampling: Samplings,
        keywords: Mapping[str, Any],
        *,
        encode: Callable[[Any], Prompt] | None = None,
        stream: bool = False,
        scored: bool = False,
        tool_use: ToolUse | None = None,
    ) -> list[Request]:
        """One request for each prompt. `encode` first turns each into a prompt, as a chat template does."""
        count = check_integer("B", B, 1, MAX_B)
        if len(prompts) * count > MAX_SEQUENCES_PER_CALL:
            raise RequestError(
                f"{len(prompts):,} prompts with B={count:,} exceed the limit of {MAX_SEQUENCES_PER_CALL:,} "
                "sequences in a call; split it"
            )
        samplings = _per_prompt(sampling, keywords, len(prompts))
        prepared: dict[int, _Prepared] = {}  # by id(settings), so that shared settings are checked once
        requests = []
        for index, (prompt, settings) in enumerate(zip(prompts, samplings, strict=True)):
            try:
                if id(settings) not in prepared:
                    prepared[id(settings)] = self._prepare(settings, tool_use)
                ids = self.token_ids(encode(prompt) if encode else prompt, settings.max_tokens > 0)
                if tool_use and tool_use.is_enforced_with(settings):
                    self._check_no_open_call(ids, tool_use)
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}") from None
            stop_ids, rules, prediction = prepared[id(settings)]
            request = Request(
                prompt_ids=ids,
                sampling=settings,
                count=count,
                max_tokens=min(settings.max_tokens, self.context - len(ids)),
                stop_ids=stop_ids,
                tokenizer=self.tokenizer,
                index=index,
                stream=stream,
                scored=scored,
            )
            request.prediction = prediction
            if settings.return_experts:
                request.experts = ExpertLog(len(ids), self.routing_shape, count)
            if rules:
                request.constrain(rules, find_thinking(self.tokenizer, ids) if self.tokenizer else None)
            requests.append(request)
        return requests

    def token_ids(self, prompt: object, generates: bool) -> list[int]:
        """A prompt's checked ids. With `generates`, they must leave room for one more."""
        tokens = self.text_ids(prompt) if isinstance(prompt, str) else _as_list(prompt)
        if tokens is None:
            raise RequestError(f"a prompt must be a string or a list of token ids, not {brief(prompt)}")
        if not tokens:
            raise RequestError("it has no tokens; give at least one")
        if len(tokens) + generates > self.context:
            raise RequestError(
                f"it has {len(tokens):,} tokens{' and needs room for one more' if generates else ''}; "
                f"this model was loaded with max_context={self.context}"
            )
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self.vocab_size:
            return list(tokens)
        return [check_integer("a token id", token, 0, self.vocab_size - 1) for token in tokens]

    def chat_ids(
        self,
        messages: object,
        tools: object = None,
        template_kwargs: object = None,
        *,
        continue_final_message: object = False,
        refuse_ignored_tools: bool = True,
    ) -> list[int]:
        """A conversation's prompt, after bounded work if it is too long."""
        if isinstance(messages, list) and len(messages) > self.context:
            raise RequestError(
                f"it has {len(messages):,} messages; this model was loaded with max_context={self.context}"
            )
        self._check_characters(_count_characters([messages, tools, template_kwargs]))
        return encode_chat(
            self.tokenizer,
            messages,
            tools,
            template_kwargs,
            continue_final_message=continue_final_message,
            refuse_ignored_tools=refuse_ignored_tools,
            check_length=self._check_tokens,
        )

    def text_ids(self, text: str) -> list[int]:
        """A text's ids, after bounded work if it is too long."""
        if self.tokenizer is None:
            raise RequestError("this checkpoint has no tokenizer; give token ids")
        self._check_characters(len(text))
        self._check_tokens(text)
        return self.tokenizer.encode(text)

    def _check_no_open_call(self, ids: list[int], use: ToolUse) -> None:
        """A grammar starts afresh with the reply, so it would not cover the rest of such a call."""
        if self.tokenizer and (begun := find_reply_format(self.tokenizer, ids, True, use).begun_part):
            raise RequestError(
                f"continue_final_message leaves {begun} open, and tool_choice, parallel_tool_calls, "
                "'strict' and json_schema can be enforced only on whole calls; end the message before it"
            )

    def _check_characters(self, characters: int) -> None:
        limit = self.context * MAX_CHARACTERS_PER_TOKEN
        if characters > limit:
            raise RequestError(
                f"it has {characters:,} characters; the limit is {limit:,} with max_context={self.context}"
            )

    def _check_tokens(self, text: str) -> None:
        """Refuses a text that is clearly too long, having tokenised little more than one context of it."""
        short = max(_PIECE_CHARACTERS, _UNCOUNTED_CHARACTERS_PER_TOKEN * self.context)
        if self.tokenizer is None or len(text) <= short:
            return
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            at_least += len(self.tokenizer.encode(text[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
            if at_least > self.context:
                raise RequestError(
                    f"it has at least {at_least:,} tokens, in {len(text):,} characters; "
                    f"this model was loaded with max_context={self.context}"
                )

    def _prepare(self, sampling: Sampling, tool_use: ToolUse | None) -> _Prepared:
        self._check_settings(sampling)
        stop_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else self.eos_ids)
        return _Prepared(stop_ids, self._rules(sampling, stop_ids, tool_use), self._prediction(sampling))

    def _check_settings(self, sampling: Sampling) -> None:
        """Checks what depends on the model."""
        for name in "logit_bias", "stop_token_ids", "logprob_token_ids":
            if ids := getattr(sampling, name):
                check_integer(f"a token id in {name}", max(ids), 0, self.vocab_size - 1)
        if sampling.return_experts and not all(self.routing_shape):
            raise RequestError("return_experts needs a mixture of experts, and this model is dense")
        if sampling.return_experts and not sampling.max_tokens:
            raise RequestError("return_experts needs max_tokens of 1 or more, which gives the whole prompt's")
        if sampling.stop and self.tokenizer is None:
            raise RequestError("this checkpoint has no tokenizer to find stop strings; use stop_token_ids")

    def _prediction(self, sampling: Sampling) -> Ints | None:
        ids = sampling.prediction
        if isinstance(ids, str):
            if self.tokenizer is None:
                raise RequestError("this checkpoint has no tokenizer; give the prediction as token ids")
            try:
                ids = encode_continuation(self.tokenizer, ids)
            except RequestError as error:
                raise RequestError(f"prediction: {error}") from None
        if not ids:
            return None
        check_integer("a token id in prediction", max(ids), 0, self.vocab_size - 1)
        return np.array(ids, np.int32)

    def _rules(self, sampling: Sampling, stop_ids: frozenset[int], tool_use: ToolUse | None) -> Rules | None:
        """What restricts the tokens, if anything does. A grammar is compiled here, on the caller's thread."""
        if sampling.min_tokens > sampling.max_tokens:
            raise RequestError(
                f"min_tokens={sampling.min_tokens:,} exceeds max_tokens={sampling.max_tokens:,}; "
                "raise max_tokens"
            )
        if tool_use and self.tokenizer:
            grammar = compile_with_calls(self.grammars, self.tokenizer, sampling, tool_use)
        else:
            grammar = self.grammars.compile(sampling)
        if not grammar and not (sampling.min_tokens and stop_ids):
            return None
        drawable = frozenset(token for token in stop_ids if token < self._sampled_vocab)
        if grammar and not drawable:
            cause = "ignore_eos leaves none" if sampling.ignore_eos else "this checkpoint names none"
            raise RequestError(
                f"{grammar.keyword} needs a token that ends the answer, and {cause}; give stop_token_ids"
            )
        if len(drawable) == self._sampled_vocab:
            raise RequestError("every token is a stop token, so none is left to draw; list fewer")
        return Rules(self._sampled_vocab, drawable, sampling.min_tokens, grammar)

    @property
    def _sampled_vocab(self) -> int:
        return min(self.vocab_size, self.tokenizer.vocab_size) if self.tokenizer else self.vocab_size

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self._sampled_vocab, self.eos_ids)


def _count_characters(value: object, depth: int = 8) -> int:
    """The length of the strings in nested lists and dicts."""
    if isinstance(value, str):
        return len(value)
    if not depth or not isinstance(value, list | tuple | Mapping):
        return 0
    items = value.values() if isinstance(value, Mapping) else value
    return sum(_count_characters(item, depth - 1) for item in items)


def _per_prompt(sampling: object, keywords: Mapping[str, Any], prompts: int) -> list[Sampling]:
    if sampling is None or isinstance(sampling, Sampling):
        return [with_keywords(sampling or Sampling(), keywords)] * prompts
    if not isinstance(sampling, list | tuple) or not all(isinstance(one, Sampling) for one in sampling):
        raise RequestError(f"sampling must be a cudarun.Sampling or a list of them, not {brief(sampling)}")
    if len(sampling) != prompts:
        raise RequestError(
            f"sampling has {len(sampling):,} entries for {prompts:,} prompts; give one for each"
        )
    return [with_keywords(one, keywords) for one in sampling]
