"""The bodies of OpenAI's requests, as pydantic models.

A model declares the fields that belong to HTTP. Prompts, conversations and sampling keywords pass
through it unchecked: the code that `generate` and `chat` use checks those, so the rules exist once.
"""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cudarun.checks import brief, check_flag, check_integer
from cudarun.errors import RequestError
from cudarun.json_input import read_object, without_nulls
from cudarun.openai_api.errors import Refusal
from cudarun.sampling import GRAMMAR_KEYWORDS, KEYWORDS, MAX_TOP_LOGPROBS, Sampling
from cudarun.session import Session

MAX_N = 128

_COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens
# Labels and hints, without which a reply is still what was asked for.
_IGNORED = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}

Flag = Annotated[bool, BeforeValidator(lambda value, info: check_flag(info.field_name, value))]
Count = Annotated[int, BeforeValidator(lambda value, info: check_integer(info.field_name, value, 1, MAX_N))]


def check_model(model: object, served: str) -> str:
    if model != served:
        raise Refusal(f"there is no model {brief(model)}; this server runs {served!r}", 404, "model")
    return served


def format_schema(name: str, given: object, holder: object) -> object:
    """The JSON schema that a format asks for, or None for text. `holder` is where its "schema" is."""
    match given, holder:
        case {"type": "text"}, _:
            return None
        case {"type": "json_object", **others}, _ if not without_nulls(others):  # type: ignore[arg-type]
            return {"type": "object"}
        case {"type": "json_schema"}, {"schema": dict(schema)}:
            return schema
        case {"type": "json_schema"}, _:
            raise Refusal(f"{name} of the type 'json_schema' has no 'schema' object; add one", param=name)
    raise unsupported(name, given)


def _predicted_text(prediction: dict[str, Any]) -> str:
    """From OpenAI's form, whose content is a string or parts of text."""
    content, texts = prediction.get("content") or "", []
    for part in content if isinstance(content, list) else [content]:
        match prediction.get("type"), part:
            case "content", str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise unsupported("prediction", prediction)
    return "".join(texts)


def unsupported(name: str, value: object) -> Refusal:
    return Refusal(f"{name}={brief(value)} is not supported; leave it out", param=name)


class StreamOptions(BaseModel):
    include_usage: Annotated[Flag, BeforeValidator(lambda value: value or False)] = False

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise RequestError(f"stream_options must be an object, not {brief(value)}")
        return value


class Fields(BaseModel):
    """What every route's body shares. Its extra fields are the sampling keywords that were given."""

    model_config = ConfigDict(extra="allow", frozen=True)
    sampling_names: ClassVar[frozenset[str]] = frozenset()
    ignored_names: ClassVar[set[str]] = set()
    # Fields that are accepted only at these values.
    only_values: ClassVar[dict[str, list[object]]] = {}

    model: str | None = None

    @classmethod
    def read(cls, data: bytes, served_model: str) -> Self:
        """Raises a RequestError for one fault: a missing field if there is one, or else the first."""
        fields = without_nulls(read_object("the body", data))
        try:
            return cls.model_validate(fields, context=served_model)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "missing")
        if fault["type"] == "value_error":
            raise fault["ctx"]["error"]  # the RequestError that a validator raised
        name = ".".join(map(str, fault["loc"]))
        problem = "is missing" if fault["type"] == "missing" else f"is not valid: {fault['msg']}"
        raise Refusal(f"the field {name!r} {problem}", param=name)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Also drops the fields that are accepted and have no effect."""
        kept = {}
        for name, value in fields.items():
            if name in cls.only_values and value not in cls.only_values[name]:
                raise unsupported(name, value)
            if name in cls.model_fields or name in cls.sampling_names:
                kept[name] = value
            elif name not in cls.only_values and name not in cls.ignored_names:
                raise Refusal(f"the field {brief(name)} is not supported here; leave it out", param=name[:64])
        return kept

    @field_validator("model", mode="before")
    @classmethod
    def _is_the_served_model(cls, model: object, info: ValidationInfo) -> str:
        return check_model(model, str(info.context))


class ConversationFields(Fields):
    """The fields that become a chat prompt."""

    messages: Any
    tools: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Flag = False
    add_generation_prompt: Flag = True  # vLLM's clients must send it with continue_final_message

    def prompt_ids(self, session: Session, tools: object, template_kwargs: object) -> list[int]:
        return session.reader.chat_ids(
            self.messages, tools, template_kwargs, continue_final_message=self.continue_final_message
        )

    @model_validator(mode="after")
    def _prompt_fields_agree(self) -> Self:
        if "add_generation_prompt" in self.model_fields_set and (
            self.add_generation_prompt == self.continue_final_message
        ):
            raise Refusal(
                "add_generation_prompt must be the opposite of continue_final_message; leave it out",
                param="add_generation_prompt",
            )
        return self


class Generating(Fields):
    """What the routes that generate share."""

    sampling_names = frozenset(KEYWORDS)
    ignored_names = _IGNORED

    stream: Flag = False

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        """The keywords of `Sampling`, with OpenAI's defaults. `context` is the model's, in tokens."""
        keywords: dict[str, Any] = {"temperature": 1, **(self.model_extra or {})}
        if isinstance(prediction := keywords.get("prediction"), dict):
            keywords["prediction"] = _predicted_text(prediction)
        if isinstance(seed := keywords.get("seed"), int) and -(2**63) <= seed < 0:  # OpenAI's are signed
            keywords["seed"] = seed + 2**64
        if keywords.get("top_p") == 0 and keywords["top_p"] is not False:  # leaves only the best token
            Sampling(temperature=keywords["temperature"])  # a bad one is still refused
            keywords |= {"top_p": 1, "temperature": 0}
        return keywords

    @staticmethod
    def with_schema(keywords: dict[str, Any], name: str, schema: object) -> dict[str, Any]:
        """Adds the schema, if any, that the field `name` gave."""
        if schema is None:
            return keywords
        if others := keywords.keys() & GRAMMAR_KEYWORDS:
            raise Refusal(f"{name} and {min(others)} cannot be combined; give only one", param=name)
        return keywords | {"json_schema": schema}


class Body(Generating):
    """What both kinds of completion share."""

    only_values: ClassVar[dict[str, list[object]]] = {
        "best_of": [1],
        "suffix": [""],
        "modalities": [["text"]],
    }

    stream_options: StreamOptions = StreamOptions.model_construct()
    return_token_ids: Flag = False
    n: Count = 1
    response_format: Any = None

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        keywords, given = super().sampling_keywords(context), self.response_format
        if given is None:
            return keywords
        holder = given.get("json_schema") if isinstance(given, dict) else None
        return self.with_schema(keywords, "response_format", format_schema("response_format", given, holder))


class CompletionBody(Body):
    """For /v1/completions, where `logprobs` is the number of top logprobs."""

    sampling_names = Body.sampling_names - {"top_logprobs"}
    only_values = Body.only_values | {"tool_choice": ["auto", "none"], "parallel_tool_calls": [True]}

    prompt: Any
    echo: Flag = False
    logprobs: int | None = None

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        defaults = {"max_tokens": _COMPLETION_TOKENS, "top_logprobs": self.logprobs or 0}
        return defaults | super().sampling_keywords(context)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _is_false_or_a_count(cls, value: object) -> int | None:
        return None if value is False else check_integer("logprobs", value, 0, MAX_TOP_LOGPROBS)


class ChatBody(Body, ConversationFields):
    """For /v1/chat/completions."""

    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Any = None
    max_completion_tokens: Any = None  # the newer name of max_tokens
    logprobs: Flag = False

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        max_tokens = context if self.max_completion_tokens is None else self.max_completion_tokens
        return {"max_tokens": max_tokens} | super().sampling_keywords(context)

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _is_a_mode_or_a_function(cls, value: object) -> object:
        match value:
            case "auto" | "none" | "required" | {"type": "function"}:
                return value
        raise unsupported("tool_choice", value)

    @field_validator("parallel_tool_calls", mode="before")
    @classmethod
    def _is_true_or_false(cls, value: object) -> object:
        if value not in (True, False):
            raise unsupported("parallel_tool_calls", value)
        return value

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        given, limit = self.model_extra or {}, self.max_completion_tokens
        if limit is not None and given.get("max_tokens", limit) != limit:
            raise Refusal("max_tokens and max_completion_tokens differ; give only one", param="max_tokens")
        if given.get("top_logprobs") and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs=true", param="top_logprobs")
        return self
