import pytest

from cudarun.text import Tokenizer
from cudarun.text.thinking import Thinking, find_thinking
from tests.text.vocabularies import byte_level, sentencepiece

REPLY = "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "state"),
    [
        ("Hello", "unopened"),
        (f"{REPLY}<think>\n", "open"),
        (f"{REPLY}<think>\n\n</think>\n\n", "closed"),
        (f"{REPLY}<think>a</think>b<|im_end|>{REPLY}", "unopened"),
        (f"<|im_start|>user\nWhat is <think>?<|im_end|>{REPLY}", "unopened"),
    ],
)
def test_only_the_last_turn_says_where_the_thought_stands(prompt, state):
    tokenizer = Tokenizer(byte_level())
    expected = Thinking(*tokenizer.encode("<think></think>"), state)
    assert find_thinking(tokenizer, tokenizer.encode(prompt)) == expected


def test_a_vocabulary_without_the_markers_does_not_think():
    assert find_thinking(Tokenizer(sentencepiece()), [5]) is None
