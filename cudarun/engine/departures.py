"""Guesses where the next prompt will depart from a request's, for layers that cannot go on from anywhere."""

import numpy as np

from cudarun.engine.request import Request
from cudarun.protocol import PAGE_TOKENS
from cudarun.text.thinking import begins_turn, find_thinking

PROMPT_TAIL = 256  # the last tokens of a prompt often change: a short question, or the opening of a reply
_MOST_MENTIONS = 64  # that are looked at, as this runs on the engine's thread


def likely_departures(request: Request, cached_pages: int) -> list[int]:
    """The ends of pages up to which a later prompt will probably repeat this one, in order.

    Where its cached pages end, two prompts have parted, and more may. Chat templates drop earlier thoughts
    once the user speaks again; after a chain of tool calls, the first can lie far before the prompt's end.
    """
    tail = request.first_target or max(len(request.prompt) - PROMPT_TAIL, 0)
    places = tail, cached_pages * PAGE_TOKENS, *_first_thought(request)
    return sorted({place - place % PAGE_TOKENS for place in places})


def _first_thought(request: Request) -> list[int]:
    """Where it opens, if the prompt has any. A header's first token may also open an answer.

    A message can mention the opening token too, so one that begins a turn is preferred.
    """
    tokenizer, ids = request.tokenizer, request.prompt_ids
    if not (tokenizer and (thinking := find_thinking(tokenizer, []))):
        return []
    opening = list(thinking.headers.thought) if thinking.headers else [thinking.open_id]
    places = np.flatnonzero(request.prompt == opening[0]).tolist()
    places = [place for place in places if ids[place : place + len(opening)] == opening][:_MOST_MENTIONS]
    for place in places:
        if begins_turn(tokenizer, ids, place):
            return [place]
    return places[:1]
