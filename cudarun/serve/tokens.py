"""/tokenize and /detokenize, in the shapes that vLLM gave them."""

import json
from typing import Any, Self

from pydantic import model_validator

from cudarun.checks import brief, check_integer
from cudarun.errors import RequestError
from cudarun.openai_api.bodies import ConversationFields, Fields
from cudarun.serve.options import Options
from cudarun.session import Session
from cudarun.text import Tokenizer
from cudarun.text.stream import decode_with_markers


class _TokenizeBody(ConversationFields):
    prompt: str | None = None
    messages: Any = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either 'prompt' or 'messages'")
        if self.prompt is not None and (others := self.model_fields_set - {"model", "prompt"}):
            raise RequestError(f"{min(others)} goes with 'messages', not with 'prompt'; leave it out")
        return self


class _DetokenizeBody(Fields):
    tokens: Any


def tokenize(session: Session, options: Options, data: bytes) -> str:
    body = _TokenizeBody.read(data, options.model_name(session))
    _require_tokenizer(session)
    if body.prompt is None:
        ids = body.prompt_ids(session, body.tools, body.chat_template_kwargs)
    else:
        ids = session.reader.text_ids(body.prompt)
    return json.dumps({"count": len(ids), "max_model_len": session.context, "tokens": ids})


def detokenize(session: Session, options: Options, data: bytes) -> str:
    """Special tokens keep their names, so that the text shows a prompt as the model gets it."""
    tokens = _DetokenizeBody.read(data, options.model_name(session)).tokens
    if not isinstance(tokens, list) or len(tokens) > session.context:
        raise RequestError(f"tokens must be a list of up to {session.context:,} ids, not {brief(tokens)}")
    tokenizer, last_id = _require_tokenizer(session), session.config.vocab_size - 1
    ids = [check_integer("each of tokens", token, 0, last_id) for token in tokens]
    return json.dumps({"prompt": decode_with_markers(tokenizer, ids)})


def _require_tokenizer(session: Session) -> Tokenizer:
    if session.tokenizer is None:
        raise RequestError("this checkpoint has no tokenizer; serve one that has")
    return session.tokenizer
