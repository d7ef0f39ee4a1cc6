"""Writes a result as a response of /v1/responses: a list of items, whole or as numbered events."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from cudarun.json_input import Json
from cudarun.openai_api.errors import error_body
from cudarun.openai_api.queries import Query
from cudarun.openai_api.replies import dumps, function_json
from cudarun.results import Delta
from cudarun.text.reply_parts import Parts, ToolCall


@dataclass
class _TextItem:
    """An item of reasoning, or a message, that is still growing."""

    is_reasoning: bool
    id: str
    pieces: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "reasoning_text" if self.is_reasoning else "output_text"

    def part(self, text: str) -> Json:
        return {"type": self.kind, "text": text} | ({} if self.is_reasoning else {"annotations": []})

    def json(self, status: str, parts: list[Json]) -> Json:
        fields: Json = {"id": self.id, "status": status, "content": parts}
        if self.is_reasoning:
            return fields | {"type": "reasoning", "summary": []}
        return fields | {"type": "message", "role": "assistant"}


class ResponsesReply:
    """A whole response is the outcome of the same events that a stream sends."""

    def __init__(self, query: Query) -> None:
        self._query, (self._request,) = query, query.requests
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": query.model,
            "error": None,
        }
        self._parser = query.reply_format.new_parser() if query.reply_format else None
        self._numbers = itertools.count()
        self._begun = False
        self._items: list[str] = []  # the JSON of those that are done
        self._open: _TextItem | None = None
        self._calls: list[ToolCall] = []  # held to the end, so that text after a call joins the one message

    def whole(self) -> Iterator[str]:
        (out,), form = self._request.completions, self._query.reply_format
        cut_off = out.finish_reason == "length"
        for parts in form.parse(out.token_ids, out.text, cut_off) if form else [Parts(content=out.text)]:
            yield from ("" for _ in self._add(parts))
            yield ""
        yield from ("" for _ in self._finish(cut_off))
        yield from self._response(self._status())

    def events(self, deltas: list[Delta]) -> Iterator[str]:
        if not self._begun:
            self._begun = True
            yield from self._response_event("created", "in_progress")
            yield from self._response_event("in_progress", "in_progress")
        for delta in deltas:
            last, cut_off = delta.finish_reason is not None, delta.finish_reason == "length"
            if self._parser:
                yield from self._add(self._parser.push(delta.token_ids, delta.text, last, cut_off))
            else:
                yield from self._add(Parts(content=delta.text))
            yield from self._finish(cut_off) if last else [""]

    def last_events(self) -> Iterator[str]:
        yield from self._response_event(self._status(), self._status())

    def error_events(self, error: BaseException) -> Iterator[str]:
        """Some clients read the error's fields from the event, and others from its "error"."""
        body = json.loads(error_body(error))
        yield self._event("error", body | {key: body["error"][key] for key in ("code", "message", "param")})

    def _add(self, parts: Parts) -> Iterator[str]:
        for is_reasoning, text in (True, parts.reasoning), (False, parts.content):
            if text:
                yield from self._add_text(is_reasoning, text)
        self._calls += parts.calls

    def _finish(self, cut_off: bool) -> Iterator[str]:
        if not (self._open or self._calls):
            yield from self._add_text(False, "")
        yield from self._close_text("incomplete" if cut_off else "completed")
        for call in self._calls:
            yield from self._add_call(call)

    def _add_text(self, is_reasoning: bool, text: str) -> Iterator[str]:
        item = self._open
        if item is None or item.is_reasoning != is_reasoning:
            yield from self._close_text("completed")
            item = self._open = _TextItem(is_reasoning, _new_id("rs" if is_reasoning else "msg"))
            yield self._item_event("output_item.added", {"item": item.json("in_progress", [])})
            yield self._part_event(item, "content_part.added", {"part": item.part("")})
        item.pieces.append(text)
        yield self._part_event(item, f"{item.kind}.delta", {"delta": text, "logprobs": []})

    def _close_text(self, status: str) -> Iterator[str]:
        item, self._open = self._open, None
        if item:
            text = "".join(item.pieces)
            yield self._part_event(item, f"{item.kind}.done", {"text": text, "logprobs": []})
            yield self._part_event(item, "content_part.done", {"part": item.part(text)})
            yield self._close_item(item.json(status, [item.part(text)]))

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        function, item_id = function_json(call), _new_id("fc")
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "status": "completed", **function}
        arguments = "function_call_arguments"
        yield self._item_event(
            "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        )
        yield self._item_event(f"{arguments}.delta", {"item_id": item_id, "delta": function["arguments"]})
        yield self._item_event(f"{arguments}.done", {"item_id": item_id, **function})
        yield self._close_item(item)

    def _close_item(self, item: Json) -> str:
        event = self._item_event("output_item.done", {"item": item})
        self._items.append(dumps(item))
        return event

    def _part_event(self, item: _TextItem, kind: str, fields: Json) -> str:
        return self._item_event(kind, {"item_id": item.id, "content_index": 0, **fields})

    def _item_event(self, kind: str, fields: Json) -> str:
        return self._event(f"response.{kind}", {"output_index": len(self._items), **fields})

    def _event(self, kind: str, fields: Json) -> str:
        data = dumps({"type": kind, "sequence_number": next(self._numbers), **fields})
        return f"event: {kind}\ndata: {data}\n\n"

    def _response_event(self, kind: str, status: str) -> Iterator[str]:
        yield self._event(f"response.{kind}", {}).removesuffix("}\n\n") + ',"response":'
        yield from self._response(status)
        yield "}\n\n"

    def _status(self) -> str:
        return "incomplete" if self._request.completions[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> Iterator[str]:
        state = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": None if status == "in_progress" else self._usage(),
        }
        yield dumps(self._head | state)[:-1] + ","
        yield self._query.settings
        yield ',"output":['
        yield from (f",{item}" if index else item for index, item in enumerate(self._items))
        yield "]}"

    def _usage(self) -> Json:
        request, form = self._request, self._query.reply_format
        read, ids = len(request.prompt), request.completions[0].token_ids
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": request.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": len(ids),
            "output_tokens_details": {"reasoning_tokens": form.reasoning_tokens(ids) if form else 0},
            "total_tokens": read + len(ids),
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
