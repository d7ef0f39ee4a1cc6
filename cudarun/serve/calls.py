"""Reads the body of an OpenAI request into the engine's requests."""

from dataclasses import dataclass
from typing import Any

from cudarun.checks import brief, check_flag, check_integer
from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.json_input import chat_prompt, read_object, without_nulls
from cudarun.prompts import split_prompts
from cudarun.sampling import KEYWORDS, MAX_TOP_LOGPROBS
from cudarun.session import Session

MAX_N = 128
MAX_SEQUENCES = 4096  # running or queued, and so also in one call
MAX_REPORTED = 2**24  # echoed tokens and logprobs in one reply

_SHARED = {"model", "n", "stream", "stream_options", "logprobs", "return_token_ids", *KEYWORDS}
_COMPLETION = _SHARED - {"top_logprobs"} | {"prompt", "echo"}
_CHAT = _SHARED | {"messages", "tools", "chat_template_kwargs", "max_completion_tokens"}
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Fields that are not supported, and the values at which they change nothing.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True],
}


class Refusal(RequestError):
    """A request that gets this HTTP status, or that fails because of one field."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


@dataclass(frozen=True)
class Call:
    """One checked HTTP request."""

    model: str
    chat: bool
    requests: list[Request]  # one for each prompt
    echoes: list[str] | None  # the prompts' texts, if the reply repeats them
    logprobs: bool
    token_ids: bool
    stream: bool
    stream_usage: bool


def check_model(session: Session, model: object) -> None:
    if model != session.name:
        raise Refusal(f"there is no model {brief(model)}; this server runs {session.name!r}", 404, "model")


def read_call(session: Session, body: bytes, chat: bool) -> Call:
    fields = without_nulls(read_object("the body", body))
    _check_fields(fields, chat)
    check_model(session, fields.get("model", session.name))
    stream, echo, token_ids = (
        check_flag(name, fields.get(name, False)) for name in ("stream", "echo", "return_token_ids")
    )
    options = fields.get("stream_options", {})
    if not isinstance(options, dict):
        raise RequestError(f"stream_options must be an object, not {brief(options)}")
    stream_usage = check_flag("include_usage", options.get("include_usage") or False)
    keywords, logprobs = _sampling(fields, session.context if chat else 16, chat)
    count = check_integer("n", fields.get("n", 1), 1, MAX_N)

    if chat:
        tools = None if fields.get("tool_choice") == "none" else fields.get("tools")
        fields["prompt"] = chat_prompt(
            session.reader, fields["messages"], tools, fields.get("chat_template_kwargs")
        )
    prompts = split_prompts(fields["prompt"])
    if not 1 <= len(prompts) * count <= MAX_SEQUENCES:
        raise RequestError(
            f"{len(prompts):,} prompts with n={count} is outside the limit of 1 to {MAX_SEQUENCES:,} "
            "sequences in a request"
        )
    requests = session.reader.requests(
        prompts, count, None, keywords, stream=stream, scored=echo and logprobs
    )
    tokens = count * sum(echo * len(request.prompt) + logprobs * request.max_tokens for request in requests)
    if (reported := tokens * (1 + requests[0].sampling.top_logprobs)) > MAX_REPORTED:
        raise RequestError(
            f"the reply could hold {reported:,} echoed tokens and logprobs; the limit is {MAX_REPORTED:,}, "
            "so lower max_tokens, n or the number of logprobs"
        )
    echoes = [_text_of(session, prompt) for prompt in prompts] if echo else None
    return Call(session.name, chat, requests, echoes, logprobs, token_ids, stream, stream_usage)


def _check_fields(fields: dict[str, Any], chat: bool) -> None:
    known = (_CHAT if chat else _COMPLETION) | _IGNORED
    for name, value in fields.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            raise Refusal(f"{name}={brief(value)} is not supported; leave it out", param=name)
        if name not in _NEUTRAL and name not in known:
            raise Refusal(f"the field {brief(name)} is not supported here; leave it out", param=name[:64])
    if (needed := "messages" if chat else "prompt") not in fields:
        raise Refusal(f"the field {needed!r} is missing", param=needed)


def _sampling(fields: dict[str, Any], max_tokens: int, chat: bool) -> tuple[dict[str, Any], bool]:
    """The keywords of `Sampling`, with OpenAI's defaults, and whether the reply has logprobs."""
    keywords = {"temperature": 1, "max_tokens": fields.get("max_completion_tokens", max_tokens)}
    keywords |= {name: fields[name] for name in KEYWORDS if name in fields}
    if fields.get("max_completion_tokens", keywords["max_tokens"]) != keywords["max_tokens"]:
        raise Refusal("max_tokens and max_completion_tokens differ; give only one", param="max_tokens")
    if isinstance(seed := keywords.get("seed"), int) and -(2**63) <= seed < 0:  # OpenAI's are signed
        keywords["seed"] = seed + 2**64
    logprobs = fields.get("logprobs", False)
    if chat:
        if not check_flag("logprobs", logprobs) and keywords.get("top_logprobs"):
            raise Refusal("top_logprobs needs logprobs=true", param="top_logprobs")
    elif logprobs is not False:
        keywords["top_logprobs"] = check_integer("logprobs", logprobs, 0, MAX_TOP_LOGPROBS)
    return keywords, logprobs is not False


def _text_of(session: Session, prompt: Any) -> str:
    return (
        prompt if isinstance(prompt, str) else session.tokenizer.decode(prompt) if session.tokenizer else ""
    )
