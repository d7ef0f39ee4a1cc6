"""From text and conversations to token ids, and back."""

from cudarun.checkpoint import Checkpoint
from cudarun.text.from_folder import tokenizer_from_folder
from cudarun.text.from_gguf import tokenizer_from_gguf
from cudarun.text.stream import TextStream
from cudarun.text.tokenizer import Tokenizer, encode_chat

__all__ = ["TextStream", "Tokenizer", "encode_chat", "load_tokenizer"]


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """The checkpoint's tokenizer, or None if it has none."""
    if checkpoint.gguf_metadata is not None:
        return tokenizer_from_gguf(checkpoint.gguf_metadata, checkpoint.name)
    return None if checkpoint.folder is None else tokenizer_from_folder(checkpoint.folder)
