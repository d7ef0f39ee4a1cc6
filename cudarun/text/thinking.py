"""The tokens between which a model thinks, and where a prompt leaves its thought."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cudarun.text import harmony
from cudarun.text.stream import decode_with_markers
from cudarun.text.tokenizer import Tokenizer

# What opens a thought, what closes it, its label, and whether it may open anywhere.
_MARKER_TEXTS = (
    ("<think>", "</think>", "", False),
    ("[THINK]", "[/THINK]", "", False),
    ("<|channel>", "<channel|>", "thought\n", True),
)
_LONGEST_HEADER, _LONGEST_ROLE = 64, 16  # tokens

# "unopened": the reply may begin with a thought. "open": it begins inside one. "closed": it is the answer.
ThoughtState = Literal["unopened", "open", "closed"]


@dataclass(frozen=True)
class Thinking:
    """How the reply to one prompt thinks."""

    open_id: int
    close_id: int
    state: ThoughtState  # at the end of the prompt
    label: str = ""  # follows the opening token, and is no part of the thought
    opens_anywhere: bool = False  # and not only at the start of a reply
    headers: harmony.Headers | None = None


def find_thinking(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Thinking | None:
    """None if the vocabulary has no pair of tokens for thoughts.

    Only the prompt's last turn counts, which is what follows its last special token. So neither an earlier
    reply's thought nor a marker in a user's message is taken for the state of this reply.
    """
    if ids := harmony.marker_ids(tokenizer):
        state, headers = harmony_state(tokenizer, prompt_ids), harmony.headers_of(tokenizer)
        return Thinking(ids[harmony.CHANNEL], ids[harmony.END], state, headers=headers)
    for *texts, label, opens_anywhere in _MARKER_TEXTS:
        open_id, close_id = map(tokenizer._backend.token_to_id, texts)
        if open_id is not None and close_id is not None:
            state = _state(tokenizer, prompt_ids, open_id, close_id)
            return Thinking(open_id, close_id, state, label, opens_anywhere)
    return None


def harmony_state(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> ThoughtState:
    """A prompt that ends neither in a thought nor before a reply's channel is simply continued."""
    ids = harmony.marker_ids(tokenizer)
    assert ids is not None
    markers = set(ids.values())
    last = next((i for i in reversed(range(len(prompt_ids))) if prompt_ids[i] in markers), None)
    if last is None:
        return "closed"
    if prompt_ids[last] == ids[harmony.START]:
        role = tokenizer.decode(prompt_ids[last + 1 : last + _LONGEST_HEADER])
        return "unopened" if role == harmony.ROLE else "closed"
    before = decode_with_markers(tokenizer, prompt_ids[max(last - _LONGEST_HEADER, 0) : last])
    is_thought = harmony.Header.read(before.rpartition(harmony.START)[2]).is_thought
    return "open" if is_thought and prompt_ids[last] == ids[harmony.MESSAGE] else "closed"


def begun_answer(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Sequence[int]:
    """The prompt's last turn without its thought. With `continue_final_message`, the answer begins there."""
    thinking = find_thinking(tokenizer, prompt_ids)
    if thinking and thinking.state == "open":
        return []
    for end in range(len(prompt_ids), 0, -1):
        token = prompt_ids[end - 1]
        if token in tokenizer._markers.texts or (thinking and token == thinking.close_id):
            return prompt_ids[end:]
    return prompt_ids


def begins_turn(tokenizer: Tokenizer, prompt_ids: Sequence[int], place: int) -> bool:
    """Whether at most the name of a role lies between a special token and this place."""
    for start in range(place, max(place - _LONGEST_ROLE, 0), -1):
        if prompt_ids[start - 1] in tokenizer._markers.texts:
            return len(tokenizer.decode(prompt_ids[start:place]).split()) <= 1
    return False


def _state(tokenizer: Tokenizer, prompt_ids: Sequence[int], open_id: int, close_id: int) -> ThoughtState:
    for token in reversed(prompt_ids):
        if token == open_id:
            return "open"
        if token == close_id:
            return "closed"
        if token in tokenizer._markers.texts:
            break
    return "unopened"
