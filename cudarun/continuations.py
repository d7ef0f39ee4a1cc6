"""Turns a context and its continuations into requests that score them and compute the context once."""

from typing import Any

import numpy as np

from cudarun.engine.request import Request
from cudarun.errors import RequestError
from cudarun.prompts import MAX_B, PromptReader, split_prompts
from cudarun.text.continuation import encode_continuation

MAX_TOKENS_PER_CALL = 2**26  # each request has its own list of the context's tokens


def read_continuations(reader: PromptReader, context: Request, continuations: object) -> list[Request]:
    """`context` is a checked request that is never run. It gives the others their start and settings."""
    items = split_prompts(continuations)
    most = min(MAX_B, MAX_TOKENS_PER_CALL // len(context.prompt))
    if len(items) > most:
        raise RequestError(
            f"there are {len(items):,} continuations; with a context of {len(context.prompt):,} tokens "
            f"a call takes {most:,}, so split it"
        )
    requests = []
    for index, item in enumerate(items):
        try:
            own = _token_ids(reader, item, len(context.prompt))
        except RequestError as error:
            raise RequestError(f"continuation {index}: {error}") from None
        request = Request(
            prompt_ids=context.prompt_ids + own,
            prompt_array=np.concatenate([context.prompt, np.array(own, np.int32)]),
            sampling=context.sampling,
            count=1,
            max_tokens=0,
            stop_ids=frozenset(),
            tokenizer=reader.tokenizer,
            index=index,
            scored=True,
        )
        request.score_after(context)
        requests.append(request)
    return requests


def _token_ids(reader: PromptReader, item: Any, context_tokens: int) -> list[int]:
    ids = reader.token_ids(item, generates=False)
    if isinstance(item, str):
        assert reader.tokenizer is not None
        ids = encode_continuation(reader.tokenizer, item)
    if not ids:
        raise RequestError("it has no tokens; give at least one")
    if context_tokens + len(ids) > reader.context:
        raise RequestError(
            f"it has {len(ids):,} tokens, after {context_tokens:,} of context; "
            f"this model was loaded with max_context={reader.context}"
        )
    return ids
