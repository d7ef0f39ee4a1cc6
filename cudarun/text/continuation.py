"""The ids of a text that continues another."""

from cudarun.errors import RequestError
from cudarun.text.tokenizer import Tokenizer


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Without what opens a prompt: BOS, and the space that SentencePiece puts before a text."""
    lead = "\n" if tokenizer._drops_first_space else ""  # takes that space
    lead_ids, ids = (
        tokenizer._merge(tokenizer._backend.encode(part, add_special_tokens=False).ids)
        for part in (lead, lead + text)
    )
    if ids[: len(lead_ids)] != lead_ids:
        raise RequestError("this tokenizer cannot encode it apart from what precedes it; give token ids")
    return ids[len(lead_ids) :]
