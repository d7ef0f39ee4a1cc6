"""Guesses where the next prompt will depart from a request's, for layers that cannot go on from anywhere."""

import numpy as np

from cudarun.engine.request import Request
from cudarun.protocol import PAGE_TOKENS
from cudarun.text.thinking import find_thinking

PROMPT_TAIL = 256  # the last tokens of a prompt often change: a short question, or the opening of a reply


def likely_departures(request: Request) -> list[int]:
    """The ends of pages up to which the next prompt will probably repeat this one.

    Chat templates drop earlier thoughts once the user speaks again. After a chain of tool calls, the first
    of those thoughts can lie far before the end of the prompt.
    """
    places = [request.first_target or max(len(request.prompt) - PROMPT_TAIL, 0)]
    if request.tokenizer and (thinking := find_thinking(request.tokenizer, [])):
        places += np.flatnonzero(request.prompt == thinking.open_id)[:1].tolist()
    return [place - place % PAGE_TOKENS for place in places]
