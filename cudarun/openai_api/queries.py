"""Turns the body of an HTTP request into a query: the engine's requests, and what the reply holds."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.openai_api.bodies import Body, ChatBody, CompletionBody
from cudarun.openai_api.errors import Refusal
from cudarun.openai_api.options import ApiOptions
from cudarun.openai_api.responses_body import ResponsesBody
from cudarun.prompts import split_prompts
from cudarun.sampling import GRAMMAR_KEYWORDS, count_rivals
from cudarun.session import Session
from cudarun.text.calls.tools import ToolUse, check_room_for_calls, read_tool_use
from cudarun.text.effort import with_effort
from cudarun.text.reply_formats import find_reply_format
from cudarun.text.reply_parts import ReplyFormat

MAX_SEQUENCES = 4096  # running or queued in the server, and so also in one query
MAX_REPORTED = 2**24  # echoed tokens, logprobs and experts in one reply

# The fields of its request that a response repeats.
_REPEATED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"}

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Compiling(Generic[_Result]):
    """The rest of a body's parsing, which compiles a grammar. Even a short grammar may be slow."""

    finish: Callable[[], _Result]


@dataclass(frozen=True, kw_only=True)
class Query:
    """One HTTP request for completions, checked and ready to run."""

    model: str
    kind: Literal["completion", "chat", "response"]
    requests: list[Request]  # one for each prompt
    stream: bool
    stream_usage: bool = False
    echoes: list[str] | None = None  # the prompts' texts, if the reply repeats them
    logprobs: bool = False
    token_ids: bool = False
    reply_format: ReplyFormat | None = None  # without one, all of the text is content
    settings: str = ""  # the members of a response's JSON that repeat the request


def read_completion(session: Session, options: ApiOptions, data: bytes) -> Query | Compiling[Query]:
    body = CompletionBody.read(data, options.model_name(session))
    keywords, logprobs = body.sampling_keywords(session.context), body.logprobs is not None

    def finish() -> Query:
        return _query(session, options, body, body.prompt, keywords, echo=body.echo, logprobs=logprobs)

    return Compiling(finish) if _has_grammar(keywords, None) else finish()


def read_chat(session: Session, options: ApiOptions, data: bytes) -> Query | Compiling[Query]:
    body = ChatBody.read(data, options.model_name(session))
    tools = None if body.tool_choice == "none" else body.tools
    variables = with_effort(session.tokenizer, body.reasoning_effort, body.chat_template_kwargs)
    prompt = body.prompt_ids(session, tools, variables)
    use = read_tool_use(session.tokenizer, tools, body.tool_choice, body.parallel_tool_calls)
    keywords = body.sampling_keywords(session.context)
    splits = options.split_reasoning or body.tools or body.reasoning_effort or _has_grammar(keywords, None)

    def finish() -> Query:
        query = _query(session, options, body, prompt, keywords, logprobs=body.logprobs, use=use)
        form = _reply_format(options, query.requests[0], tools, use)
        return replace(query, reply_format=form if form and (splits or form.text_hides_thought) else None)

    return Compiling(finish) if _has_grammar(keywords, use) else finish()


def read_response(session: Session, options: ApiOptions, data: bytes) -> Query | Compiling[Query]:
    body = ResponsesBody.read(data, options.model_name(session))
    tools, choice = body.chat_tools(), body.chat_tool_choice()
    tools = [] if choice == "none" else tools
    variables = with_effort(session.tokenizer, body.effort(), body.chat_template_kwargs)
    prompt = session.reader.chat_ids(body.messages(), tools, variables)
    use = read_tool_use(session.tokenizer, tools, choice, body.parallel_tool_calls)
    keywords = body.sampling_keywords(session.context)

    def finish() -> Query:
        requests = session.reader.requests([prompt], 1, None, keywords, stream=body.stream, tool_use=use)
        settings = {name: getattr(body, name) for name in sorted(_REPEATED)} | {"store": False}
        return Query(
            model=options.model_name(session),
            kind="response",
            requests=requests,
            stream=body.stream,
            reply_format=_reply_format(options, requests[0], tools, use),
            settings=json.dumps(settings)[1:-1],
        )

    return Compiling(finish) if _has_grammar(keywords, use) else finish()


def _has_grammar(keywords: dict[str, Any], use: ToolUse | None) -> bool:
    return bool(keywords.keys() & GRAMMAR_KEYWORDS or (use and use.needs_grammar))


def _reply_format(
    options: ApiOptions, request: Request, tools: object, use: ToolUse | None
) -> ReplyFormat | None:
    if tools:
        check_room_for_calls(request.sampling, use)
    if options.raw_replies or request.tokenizer is None:
        return None
    form = find_reply_format(request.tokenizer, request.prompt_ids, request.sampling.skip_special_tokens, use)
    return form if form.may_split else None


def _query(
    session: Session,
    options: ApiOptions,
    body: Body,
    prompt: object,
    keywords: dict[str, Any],
    *,
    logprobs: bool,
    echo: bool = False,
    use: ToolUse | None = None,
) -> Query:
    prompts = split_prompts(prompt)
    if not 1 <= len(prompts) * body.n <= MAX_SEQUENCES:
        raise RequestError(
            f"{len(prompts):,} prompts with n={body.n} is outside the limit of 1 to {MAX_SEQUENCES:,} "
            "sequences in a request"
        )
    requests = session.reader.requests(
        prompts, body.n, None, keywords, stream=body.stream, scored=echo and logprobs, tool_use=use
    )
    if requests[0].sampling.logprob_token_ids and not logprobs:
        raise Refusal("logprob_token_ids needs logprobs; set that too", param="logprob_token_ids")
    _check_reply_size(requests, echo, logprobs)
    return Query(
        model=options.model_name(session),
        kind="chat" if isinstance(body, ChatBody) else "completion",
        requests=requests,
        echoes=[_text_of(session, prompt) for prompt in prompts] if echo else None,
        logprobs=logprobs,
        token_ids=body.return_token_ids,
        stream=body.stream,
        stream_usage=body.stream_options.include_usage,
    )


def _check_reply_size(requests: list[Request], echo: bool, logprobs: bool) -> None:
    reported = 0
    for request in requests:
        tokens = (len(request.prompt) if echo else 0) + (request.max_tokens if logprobs else 0)
        reported += request.count * tokens * (1 + count_rivals(request.sampling))
        if log := request.experts:
            reported += (
                request.count * (len(log.prompt) + request.max_tokens) * math.prod(log.prompt.shape[1:])
            )
    if reported > MAX_REPORTED:
        kinds = "experts and logprobs" if requests[0].experts else "echoed tokens and logprobs"
        raise RequestError(
            f"the reply could hold {reported:,} {kinds}; the limit is {MAX_REPORTED:,}, "
            "so lower max_tokens, n or the number of logprobs"
        )


def _text_of(session: Session, prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return session.tokenizer.decode(prompt) if session.tokenizer else ""
