"""What the two processes send each other, as one line of JSON each way."""

from typing import Any, Literal, NamedTuple


class Job(NamedTuple):
    source: str
    markers: str  # a pattern for the text that gets a seal
    named_tokens: dict[str, str]
    variables: dict[str, Any]
    now: str  # the time that the template sees, in ISO 8601
    max_seconds: float
    max_memory: int
    max_characters: int


class Outcome(NamedTuple):
    kind: Literal["rendered", "refused", "broken", "failed", "too slow", "too large", "too long", "died"]
    text: str = ""  # the prompt, or the cause of a failure
