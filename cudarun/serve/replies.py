"""Writes results in OpenAI's shapes."""

import json
import secrets
import time
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from cudarun.engine.request import Request
from cudarun.results import Delta
from cudarun.serve.queries import Query
from cudarun.text import TextStream
from cudarun.text.tokenizer import decode_token

Json = dict[str, Any]
Top = dict[int, float]

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reply:
    """The answer to one query: whole, or as server-sent events."""

    def __init__(self, query: Query) -> None:
        self._query = query
        kind = "chat.completion.chunk" if query.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if query.chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if query.chat else "text_completion",
            "created": int(time.time()),
            "model": query.model,
        }
        usage = ',"usage":null' if query.stream_usage else ""
        self._opening = f'data: {_dumps(self._head)[:-1]}{usage},"choices":['
        self._choices = [_Choice(query, request) for request in query.requests for _ in range(request.count)]

    def whole(self) -> str:
        completions = (completion for request in self._query.requests for completion in request.completions)
        choices = ",".join(
            choice.write(Delta(index, c.text, c.token_ids, c.logprobs, c.finish_reason, c.top_logprobs))
            for index, (choice, c) in enumerate(zip(self._choices, completions, strict=True))
        )
        return f'{_dumps(self._head | {"usage": self._usage()})[:-1]},"choices":[{choices}]}}'

    def events(self, deltas: list[Delta]) -> str:
        return "".join([f"{self._opening}{self._choices[d.index].write(d)}]}}\n\n" for d in deltas])

    def last_events(self) -> str:
        usage = _dumps(self._head | {"choices": [], "usage": self._usage()})
        return (f"data: {usage}\n\n" if self._query.stream_usage else "") + "data: [DONE]\n\n"

    def _usage(self) -> Json:
        requests = self._query.requests
        read = sum(len(request.prompt) for request in requests)
        written = sum(len(completion.token_ids) for request in requests for completion in request.completions)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class _Choice:
    """Writes the JSON of one sequence's deltas. It runs for every token, so it formats strings, for speed."""

    def __init__(self, query: Query, request: Request) -> None:
        self._query, self._request = query, request
        self._first = True
        self._offset = 0  # of the next token, in the text of the reply
        self._decoder = TextStream(request.tokenizer, request.prompt_ids, ())

    def write(self, delta: Delta) -> str:
        query, first, self._first = self._query, self._first, False
        echo = query.echoes[self._request.index] if first and query.echoes else None
        text = quote(echo + delta.text if echo else delta.text)
        if query.chat:
            role = '"role":"assistant",' if first else ""
            content = f'"{"delta" if query.stream else "message"}":{{{role}"content":{text}}}'
        else:
            content = f'"text":{text}'
        logprobs = "null"
        if query.logprobs:
            logprobs = _dumps(self._chat_logprobs(delta) if query.chat else self._text_logprobs(delta, echo))
        ids = f',"token_ids":{delta.token_ids}' if query.token_ids else ""
        reason = f'"{delta.finish_reason}"' if delta.finish_reason else "null"
        return f'{{"index":{delta.index},{content},"logprobs":{logprobs}{ids},"finish_reason":{reason}}}'

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*rival) for rival in top.items()]}
            for token, logprob, top in _by_token(delta.token_ids, delta.logprobs, delta.top_logprobs)
        ]
        return {"content": content}

    def _text_logprobs(self, delta: Delta, echo: str | None) -> Json:
        names: list[str] = []
        logprobs: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        offsets: list[int] = []
        rows = _by_token(delta.token_ids, delta.logprobs, delta.top_logprobs)
        if echo is not None:
            score = self._request.score
            names, logprobs, tops = [self._name(score.token_ids[0])], [None], [None]
            rows = [*_by_token(score.token_ids[1:], score.logprobs, score.top_logprobs), *rows]
            offsets, self._offset = list(self._echo_offsets(echo)), len(echo)
        for token, logprob, top in rows:
            names.append(self._name(token))
            logprobs.append(logprob)
            named: dict[str, float] = {}
            for rival, value in (top | {token: logprob}).items():
                named.setdefault(self._name(rival), value)  # of tokens with one name, keep the likeliest
            tops.append(named)
        for token in delta.token_ids:
            offsets.append(self._offset)
            self._offset += len(self._decoder.push(token))
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _echo_offsets(self, echo: str) -> Iterator[int]:
        decoder, offset = TextStream(self._request.tokenizer, (), ()), 0
        for token in self._request.prompt_ids:
            yield min(offset, len(echo))
            offset += len(decoder.push(token))
            # A special token decodes to no text, but the echoed prompt may hold its name.
            if not self._bytes(token) and echo.startswith(marker := self._name(token), offset):
                offset += len(marker)

    def _bytes(self, token: int) -> bytes:
        return self._decode(token)[0]

    def _name(self, token: int) -> str:
        """A token as OpenAI's logprobs name it."""
        piece, special_name = self._decode(token)
        if piece:
            try:
                return piece.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
        return special_name or f"token_id:{token}"

    def _decode(self, token: int) -> tuple[bytes, str | None]:
        tokenizer = self._request.tokenizer
        return decode_token(tokenizer, token) if tokenizer else (b"", None)


def _by_token(ids: list[int], logprobs: list[float], tops: list[Top] | None) -> list[tuple[int, float, Top]]:
    return list(zip(ids, logprobs, tops or [{}] * len(ids), strict=True))
