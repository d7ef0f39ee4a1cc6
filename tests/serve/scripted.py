"""A server whose model thinks and calls tools as a test dictates."""

import re

from tests.engine.fake_runner import EOS, FakeRunner
from tests.text.calling import TEMPLATES

CALL = '<tool_call>\n{"name": "time", "arguments": {"city": "Tromsø"}}\n</tool_call>'
THOUGHT = "<think>\nHmm.\n</think>\n\n"

_THOUGHT_IDS = {"<think>": [EOS + 1], "</think>": [EOS + 2]}
_TEMPLATE = TEMPLATES["Hermes"] + "{{ '<think></think>' if enable_thinking is false }}"


def scripted(start, reply, options=None, template=_TEMPLATE):
    pieces = re.split("(</?think>)", reply)
    ids = [token for piece in pieces for token in _THOUGHT_IDS.get(piece, piece.encode())]
    runner = FakeRunner(reply=[*ids, EOS])
    return start(runner, options=options, template=template, added_tokens=_THOUGHT_IDS, max_context=4096)


def last_prompt(server):
    prompt = next(step for step in reversed(server.runner.steps) if step.starts).starts[0].prompt
    return server.llm.tokenizer.decode(prompt)
