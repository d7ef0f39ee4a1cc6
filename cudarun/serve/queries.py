"""Turns the body of an HTTP request into a query: the engine's requests, and what the reply holds."""

from dataclasses import dataclass
from typing import Any

from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.prompts import split_prompts
from cudarun.serve.bodies import Body, ChatBody, CompletionBody
from cudarun.session import Session

MAX_SEQUENCES = 4096  # running or queued in the server, and so also in one query
MAX_REPORTED = 2**24  # echoed tokens and logprobs in one reply


@dataclass(frozen=True)
class Query:
    """One HTTP request for completions, checked and ready to run."""

    model: str
    chat: bool
    requests: list[Request]  # one for each prompt
    echoes: list[str] | None  # the prompts' texts, if the reply repeats them
    logprobs: bool
    token_ids: bool
    stream: bool
    stream_usage: bool


def read_completion(session: Session, data: bytes) -> Query:
    body = CompletionBody.read(data, session.name)
    return _query(session, body, body.prompt, echo=body.echo, logprobs=body.logprobs is not None)


def read_chat(session: Session, data: bytes) -> Query:
    body = ChatBody.read(data, session.name)
    tools = None if body.tool_choice == "none" else body.tools
    prompt = session.reader.chat_ids(
        body.messages, tools, body.chat_template_kwargs, continue_final_message=body.continue_final_message
    )
    return _query(session, body, prompt, echo=False, logprobs=body.logprobs)


def _query(session: Session, body: Body, prompt: object, *, echo: bool, logprobs: bool) -> Query:
    prompts = split_prompts(prompt)
    if not 1 <= len(prompts) * body.n <= MAX_SEQUENCES:
        raise RequestError(
            f"{len(prompts):,} prompts with n={body.n} is outside the limit of 1 to {MAX_SEQUENCES:,} "
            "sequences in a request"
        )
    keywords = body.sampling_keywords(session.context)
    requests = session.reader.requests(
        prompts, body.n, None, keywords, stream=body.stream, scored=echo and logprobs
    )
    _check_reply_size(requests, echo, logprobs)
    return Query(
        model=session.name,
        chat=isinstance(body, ChatBody),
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
        reported += request.count * tokens * (1 + request.sampling.top_logprobs)
    if reported > MAX_REPORTED:
        raise RequestError(
            f"the reply could hold {reported:,} echoed tokens and logprobs; the limit is {MAX_REPORTED:,}, "
            "so lower max_tokens, n or the number of logprobs"
        )


def _text_of(session: Session, prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return session.tokenizer.decode(prompt) if session.tokenizer else ""
