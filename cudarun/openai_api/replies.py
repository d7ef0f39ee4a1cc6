"""Writes results in OpenAI's shapes.

A reply comes as fragments of JSON, each of which is quick to make, however long the reply is.
"""

import functools
import json
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice, repeat
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from cudarun.engine.request import Request
from cudarun.json_input import Json
from cudarun.openai_api.errors import error_body
from cudarun.openai_api.queries import Query
from cudarun.results import Delta
from cudarun.sampling import count_rivals
from cudarun.text import TextStream, Tokenizer
from cudarun.text.reply_parts import Parts, ToolCall
from cudarun.text.tokenizer import decode_token

Top = dict[int, float]

_VALUES_PER_FRAGMENT = 128  # about; a token's top logprobs each count
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reply:
    """The answer to one query: whole, or as server-sent events."""

    def __init__(self, query: Query) -> None:
        self._query, chat = query, query.kind == "chat"
        kind = "chat.completion.chunk" if query.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": query.model,
        }
        usage = ',"usage":null' if query.stream_usage else ""
        self._opening = f'data: {dumps(self._head)[:-1]}{usage},"choices":['
        self._name = functools.cache(functools.partial(_token_name, query.requests[0].tokenizer))
        self._choices: dict[int, _Choice] = {}  # by index, from a sequence's first delta to its last

    def whole(self) -> Iterator[str]:
        yield f'{dumps(self._head | {"usage": self._usage()})[:-1]},"choices":['
        completions = (completion for request in self._query.requests for completion in request.completions)
        for index, c in enumerate(completions):
            yield "," if index else ""
            yield from self._write(
                Delta(index, c.text, c.token_ids, c.logprobs, c.finish_reason, c.top_logprobs, c.experts)
            )
        yield "]}"

    def events(self, deltas: list[Delta]) -> Iterator[str]:
        for delta in deltas:
            yield from self._write(delta, self._opening, "]}\n\n")

    def last_events(self) -> Iterator[str]:
        usage = dumps(self._head | {"choices": [], "usage": self._usage()})
        yield (f"data: {usage}\n\n" if self._query.stream_usage else "") + "data: [DONE]\n\n"

    def error_events(self, error: BaseException) -> Iterator[str]:
        yield f"data: {error_body(error)}\n\n"

    def _write(self, delta: Delta, before: str = "", after: str = "") -> Iterator[str]:
        choice = self._choices.get(delta.index)
        if choice is None:
            requests = self._query.requests
            request = requests[delta.index // requests[0].count]
            choice = self._choices[delta.index] = _Choice(self._query, request, self._name)
        if delta.finish_reason:
            del self._choices[delta.index]
        return choice.write(delta, before, after)

    def _usage(self) -> Json:
        requests = self._query.requests
        read = sum(len(request.prompt) for request in requests)
        written = sum(len(completion.token_ids) for request in requests for completion in request.completions)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {
                "cached_tokens": sum(request.cached_tokens or 0 for request in requests)
            },
        }


class _Choice:
    """Writes the JSON of one sequence's deltas. It runs for every token, so it formats strings, for speed."""

    def __init__(self, query: Query, request: Request, name: Callable[[int], str]) -> None:
        self._query, self._request, self._name = query, request, name
        self._first = True
        self._parser = query.reply_format.new_parser() if query.reply_format and query.stream else None
        self._call_count = 0
        self._offset = 0  # of the next token, in the text of the reply
        self._decoder = TextStream(
            request.tokenizer, request.prompt_ids, (), request.sampling.skip_special_tokens
        )

    def write(self, delta: Delta, before: str, after: str) -> Iterator[str]:
        query, first, self._first = self._query, self._first, False
        echo = query.echoes[self._request.index] if first and query.echoes else None
        if query.kind == "chat":
            role = '"role":"assistant",' if first else ""
            members = (
                (yield from self._parsed(delta)) if query.reply_format else f'"content":{quote(delta.text)}'
            )
            content = f'"{"delta" if query.stream else "message"}":{{{role}{members}}}'
        else:
            content = f'"text":{quote(echo + delta.text if echo else delta.text)}'
        ids = f',"token_ids":{delta.token_ids}' if query.token_ids else ""
        finish_reason = (
            "tool_calls" if self._call_count and delta.finish_reason == "stop" else delta.finish_reason
        )
        reason = f'"{finish_reason}"' if finish_reason else "null"
        head = f'{before}{{"index":{delta.index},{content},"logprobs":'
        if delta.experts is not None:
            yield f'{before}{{"index":{delta.index},{content},"experts":['
            yield from (f"{',' if at else ''}{dumps(row.tolist())}" for at, row in enumerate(delta.experts))
            head = '],"logprobs":'
        tail = f'{ids},"finish_reason":{reason}}}{after}'
        if not query.logprobs:
            yield f"{head}null{tail}"
            return
        arrays = self._chat_logprobs(delta) if query.kind == "chat" else self._text_logprobs(delta, echo)
        if echo is None and len(delta.token_ids) <= 1:  # as in most events
            yield head + dumps({name: list(values) for name, values in arrays.items()}) + tail
        else:
            yield head
            yield from _in_fragments(
                arrays, max(_VALUES_PER_FRAGMENT // (1 + count_rivals(self._request.sampling)), 1)
            )
            yield tail

    def _parsed(self, delta: Delta) -> Generator[str, None, str]:
        """Returns the members of a message. Its empty fragments let other clients in while it parses."""
        form, cut_off = self._query.reply_format, delta.finish_reason == "length"
        assert form is not None
        if self._parser:
            parts = self._parser.push(delta.token_ids, delta.text, delta.finish_reason is not None, cut_off)
        else:
            pieces = []
            for piece in form.parse(delta.token_ids, delta.text, cut_off):
                pieces.append(piece)
                yield ""
            parts = Parts.joined(pieces)
        only_calls = parts.calls and not parts.content and not self._parser
        members = f'"content":{"null" if only_calls else quote(parts.content)}'
        if parts.reasoning:
            members += f',"reasoning_content":{quote(parts.reasoning)}'
        calls = []
        for call in parts.calls:
            index = {"index": self._call_count} if self._parser else {}
            calls.append(dumps({**index, "id": call.id, "type": "function", "function": function_json(call)}))
            self._call_count += 1
            yield ""
        return f'{members},"tool_calls":[{",".join(calls)}]' if calls else members

    def _chat_logprobs(self, delta: Delta) -> dict[str, Iterable[Any]]:
        def entry(token: int, logprob: float) -> Json:
            piece = self._bytes(token, self._request.sampling.skip_special_tokens)
            return {"token": self._name(token), "logprob": logprob, "bytes": list(piece)}

        content = (
            entry(token, logprob) | {"top_logprobs": [entry(*rival) for rival in top.items()]}
            for token, logprob, top in _by_token(delta.token_ids, delta.logprobs, delta.top_logprobs)
        )
        return {"content": content}

    def _text_logprobs(self, delta: Delta, echo: str | None) -> dict[str, Iterable[Any]]:
        ids: Iterable[int] = delta.token_ids
        logprobs: Iterable[float | None] = delta.logprobs
        tops: Iterable[Json | None] = self._named_tops(delta.token_ids, delta.logprobs, delta.top_logprobs)
        offsets: Iterable[int] = self._offsets(delta.token_ids)
        if echo is not None:
            score = self._request.score
            scored = self._named_tops(islice(score.token_ids, 1, None), score.logprobs, score.top_logprobs)
            ids = chain(score.token_ids, ids)
            logprobs = chain([None], score.logprobs, logprobs)
            tops = chain([None], scored, tops)
            offsets, self._offset = chain(self._echo_offsets(echo), offsets), len(echo)
        names = map(self._name, ids)
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _named_tops(
        self, ids: Iterable[int], logprobs: list[float], tops: list[Top] | None
    ) -> Iterator[Json]:
        for token, logprob, top in _by_token(ids, logprobs, tops):
            named: Json = {}
            for rival, value in (top | {token: logprob}).items():
                named.setdefault(self._name(rival), value)  # of tokens with one name, keep the likeliest
            yield named

    def _offsets(self, ids: list[int]) -> Iterator[int]:
        for token in ids:
            yield self._offset
            self._offset += len(self._decoder.push(token))

    def _echo_offsets(self, echo: str) -> Iterator[int]:
        decoder, offset = TextStream(self._request.tokenizer), 0
        for token in self._request.prompt_ids:
            yield min(offset, len(echo))
            offset += len(decoder.push(token))
            # A special token decodes to no text, but the echoed prompt may hold its name.
            if not self._bytes(token) and echo.startswith(marker := self._name(token), offset):
                offset += len(marker)

    def _bytes(self, token: int, skip_special_tokens: bool = True) -> bytes:
        tokenizer = self._request.tokenizer
        piece, special_name = decode_token(tokenizer, token) if tokenizer else (b"", None)
        return piece if skip_special_tokens or special_name is None else special_name.encode()


def function_json(call: ToolCall) -> dict[str, str]:
    return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}


def _token_name(tokenizer: Tokenizer | None, token: int) -> str:
    """A token as OpenAI's logprobs name it."""
    piece, special_name = decode_token(tokenizer, token) if tokenizer else (b"", None)
    if piece:
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
    return special_name or f"token_id:{token}"


def _by_token(
    ids: Iterable[int], logprobs: list[float], tops: list[Top] | None
) -> Iterator[tuple[int, float, Top]]:
    return zip(ids, logprobs, tops or repeat({}, len(logprobs)), strict=True)


def _in_fragments(arrays: dict[str, Iterable[Any]], size: int) -> Iterator[str]:
    """The JSON of an object of arrays, `size` items at a time."""
    for index, (name, array) in enumerate(arrays.items()):
        yield f'{"," if index else "{"}"{name}":['
        items, separator = iter(array), ""
        while some := list(islice(items, size)):
            yield separator + dumps(some)[1:-1]
            separator = ","
        yield "]"
    yield "}"
