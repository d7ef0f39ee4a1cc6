"""The tokens between which a model thinks, and where a prompt leaves its thought."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cudarun.text.tokenizer import Tokenizer

_MARKER_TEXTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

# "unopened": the reply may begin with a thought. "open": it begins inside one. "closed": it is the answer.
ThoughtState = Literal["unopened", "open", "closed"]


@dataclass(frozen=True)
class Thinking:
    """How the reply to one prompt thinks."""

    open_id: int
    close_id: int
    state: ThoughtState  # at the end of the prompt


def find_thinking(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Thinking | None:
    """None if the vocabulary has no pair of tokens for thoughts.

    Only the prompt's last turn counts, which is what follows its last special token. So neither an earlier
    reply's thought nor a marker in a user's message is taken for the state of this reply.
    """
    for texts in _MARKER_TEXTS:
        open_id, close_id = map(tokenizer._backend.token_to_id, texts)
        if open_id is not None and close_id is not None:
            return Thinking(open_id, close_id, _state(tokenizer, prompt_ids, open_id, close_id))
    return None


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


def _state(tokenizer: Tokenizer, prompt_ids: Sequence[int], open_id: int, close_id: int) -> ThoughtState:
    for token in reversed(prompt_ids):
        if token == open_id:
            return "open"
        if token == close_id:
            return "closed"
        if token in tokenizer._markers.texts:
            break
    return "unopened"
