"""How a sequence picks its tokens, and when it ends."""

import hashlib
import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from cudarun.checks import brief, check_flag, check_integer, check_number, unwrap
from cudarun.errors import RequestError
from cudarun.keywords import check_keywords, checking_keywords

_INT32_MAX = 2**31 - 1

MAX_NEW_TOKENS = _INT32_MAX
MAX_TOP_LOGPROBS = 64
MAX_NAMED_TOKENS = 256  # in logprob_token_ids
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 2**20  # in logit_bias, and in stop_token_ids
MAX_GRAMMAR_CHARACTERS = 2**18  # of a schema's JSON, a regex, all the choices, or a grammar
MAX_SCHEMA_NESTING = 64  # of arrays and objects
MAX_CHOICES = 10_000
MAX_PREDICTION_TOKENS, MAX_PREDICTION_CHARACTERS = 2**18, 2**20
GRAMMAR_KEYWORDS = ("json_schema", "regex", "choices", "grammar")

_SEED_BITS = 53  # a seed that cudarun picks survives any JSON parser
_LEAST_TOP_P = 1e-9  # already keeps the best token alone, and does not round to 0 in float32


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling keywords of `generate`, `chat` and `stream`, checked on construction.

    They apply in this order: the grammar and min_tokens, bias, penalties, temperature, top-k, top-p, min-p.
    """

    max_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None
    stop: Sequence[str] = ()  # one string or several; kept as a tuple
    stop_token_ids: Collection[int] = ()  # kept as a frozenset
    ignore_eos: bool = False
    top_logprobs: int = 0
    skip_special_tokens: bool = True  # False writes their names into the text
    min_tokens: int = 0  # no EOS or stop token is drawn before this many
    # At most one of these four says what the answer must look like.
    json_schema: Mapping[str, Any] | type | None = field(default=None, hash=False)  # kept as a dict
    regex: str | None = None
    choices: Sequence[str] | None = None  # kept as a tuple
    grammar: str | None = None  # in Lark's syntax
    # A guess at the output, as text or as token ids, which are kept as a tuple. It changes only the speed.
    prediction: str | Sequence[int] | None = None
    logprob_token_ids: Collection[int] = ()  # join each token's top_logprobs; kept as a sorted tuple
    return_experts: bool = False

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": check_integer("max_tokens", self.max_tokens, 0, MAX_NEW_TOKENS),
            "temperature": check_number("temperature", self.temperature, 0, 1e6),
            "top_k": max(0, check_integer("top_k", self.top_k, -1, _INT32_MAX)),
            "top_p": max(_LEAST_TOP_P, check_number("top_p", self.top_p, 0, 1, above=True)),
            "min_p": check_number("min_p", self.min_p, 0, 1),
            "repetition_penalty": check_number("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "presence_penalty": check_number("presence_penalty", self.presence_penalty, -100, 100),
            "frequency_penalty": check_number("frequency_penalty", self.frequency_penalty, -100, 100),
            "logit_bias": _check_bias(self.logit_bias),
            "seed": None if self.seed is None else check_integer("seed", self.seed, 0, 2**64 - 1),
            "stop": _check_stop(self.stop),
            "stop_token_ids": _check_ids("stop_token_ids", self.stop_token_ids, MAX_LISTED_TOKENS),
            "ignore_eos": check_flag("ignore_eos", self.ignore_eos),
            "top_logprobs": check_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "skip_special_tokens": check_flag("skip_special_tokens", self.skip_special_tokens),
            "min_tokens": check_integer("min_tokens", self.min_tokens, 0, MAX_NEW_TOKENS),
            "json_schema": _check_schema(self.json_schema),
            "regex": None if self.regex is None else _check_source("regex", self.regex),
            "choices": _check_choices(self.choices),
            "grammar": None if self.grammar is None else _check_source("grammar", self.grammar),
            "prediction": _check_prediction(self.prediction),
            "logprob_token_ids": tuple(
                sorted(_check_ids("logprob_token_ids", self.logprob_token_ids, MAX_NAMED_TOKENS))
            ),
            "return_experts": check_flag("return_experts", self.return_experts),
        }
        given = [name for name in GRAMMAR_KEYWORDS if checked[name] is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined; give only one")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def count_rivals(sampling: Sampling) -> int:
    """The most entries that one token's `top_logprobs` can have."""
    return sampling.top_logprobs + len(sampling.logprob_token_ids)


Sampling.__init__ = checking_keywords()(Sampling.__init__)  # type: ignore[method-assign]
KEYWORDS = tuple(setting.name for setting in fields(Sampling))


def with_keywords(sampling: Sampling, keywords: Mapping[str, Any]) -> Sampling:
    """`sampling` with some fields replaced. An unknown keyword is a RequestError."""
    check_keywords(keywords, KEYWORDS)
    return replace(sampling, **keywords) if keywords else sampling


def sequence_seed(seed: int | None, index: int) -> int:
    """The seed of a prompt's sequence number `index`."""
    if seed is None:
        return secrets.randbits(_SEED_BITS)
    if index == 0:
        return seed
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - _SEED_BITS)


def _check_list(name: str, value: object, wanted: str, limit: int) -> Collection[Any]:
    if value is None:
        return ()
    value = unwrap(value)
    if not isinstance(value, Collection) or isinstance(value, str | bytes | Mapping):
        raise RequestError(f"{name} must be {wanted}, not {brief(value)}")
    if len(value) > limit:
        raise RequestError(f"{name} has {len(value):,} entries; the limit is {limit:,}")
    return value


def _check_stop(stop: object) -> tuple[str, ...]:
    listed = [stop] if isinstance(stop, str) else stop
    strings = tuple(_check_list("stop", listed, "a string or a list of strings", MAX_STOP_STRINGS))
    for string in strings:
        if not isinstance(string, str) or not 1 <= len(string) <= MAX_STOP_CHARACTERS:
            raise RequestError(
                f"each stop must be a string of 1 to {MAX_STOP_CHARACTERS:,} characters, not {brief(string)}"
            )
    return strings


def _check_ids(name: str, ids: object, limit: int) -> frozenset[int]:
    listed = _check_list(name, ids, "a list of token ids", limit)
    return frozenset(check_integer(f"each of {name}", token, 0, _INT32_MAX) for token in listed)


def _check_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {brief(bias)}")
    checked = {}
    for key in _check_list("logit_bias", bias.keys(), "a mapping", MAX_LISTED_TOKENS):
        from_json = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = check_integer("each key of logit_bias", int(key) if from_json else key, 0, _INT32_MAX)
        checked[token] = check_number(f"logit_bias[{token}]", bias[key], -1e9, 1e9)
    return checked or None


def _check_source(name: str, text: object, limit: int = MAX_GRAMMAR_CHARACTERS) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {brief(text)}")
    if len(text) > limit:
        raise RequestError(f"{name} has {len(text):,} characters; the limit is {limit:,}, so shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds a lone surrogate, which is not a character; remove it") from None
    return text


def _check_prediction(prediction: object) -> str | tuple[int, ...] | None:
    if isinstance(prediction, str):
        return _check_source("prediction", prediction, MAX_PREDICTION_CHARACTERS) or None
    ids = _check_list("prediction", prediction, "a string or a list of token ids", MAX_PREDICTION_TOKENS)
    return tuple(check_integer("each token id in prediction", token, 0, _INT32_MAX) for token in ids) or None


def _check_choices(choices: object) -> tuple[str, ...] | None:
    if choices is None:
        return None
    strings = tuple(_check_list("choices", choices, "a list of strings", MAX_CHOICES))
    if not strings or not all(isinstance(string, str) for string in strings):
        raise RequestError(f"choices must be a list of one or more strings, not {brief(choices)}")
    _check_source("choices", "".join(strings))
    return strings


def _check_schema(schema: Any) -> dict[str, Any] | None:
    """A copy in plain JSON values. A pydantic class is known by its method, so pydantic is not imported."""
    if schema is None:
        return None
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        try:
            schema = schema.model_json_schema()
        except Exception as error:
            raise RequestError(f"json_schema: {schema.__name__} has no JSON Schema ({error})") from error
    if not isinstance(schema, Mapping):
        raise RequestError(f"json_schema must be a dict or a pydantic class, not {brief(schema)}")
    _check_schema_size(schema)
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema must hold only JSON values: {error}") from None
    copy: dict[str, Any] = json.loads(_check_source("json_schema", text))
    return copy


def _check_schema_size(schema: Mapping[str, Any]) -> None:
    """Takes bounded work, even if the schema holds itself, or one part of it many times over."""
    pending: list[tuple[Any, int]] = [(schema, 1)]
    values = 0
    while pending:
        container, depth = pending.pop()
        values += len(container)
        if depth > MAX_SCHEMA_NESTING:
            raise RequestError(
                f"json_schema nests beyond the limit of {MAX_SCHEMA_NESTING} levels; move parts into $defs"
            )
        if values > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"json_schema is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters; shorten it"
            )
        members = container.values() if isinstance(container, Mapping) else container
        pending += [(member, depth + 1) for member in members if isinstance(member, Mapping | list | tuple)]
