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
from cudarun.sampling import KEYWORDS, MAX_TOP_LOGPROBS, Sampling
from cudarun.serve.errors import Refusal

MAX_N = 128

_COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens
# Labels and hints, without which a reply is still what was asked for.
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}
# Fields that are accepted only at these values, which need no support.
_ONLY_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True],
}

Flag = Annotated[bool, BeforeValidator(lambda value, info: check_flag(info.field_name, value))]
Count = Annotated[int, BeforeValidator(lambda value, info: check_integer(info.field_name, value, 1, MAX_N))]


def check_model(model: object, served: str) -> str:
    if model != served:
        raise Refusal(f"there is no model {brief(model)}; this server runs {served!r}", 404, "model")
    return served


class StreamOptions(BaseModel):
    include_usage: Annotated[Flag, BeforeValidator(lambda value: value or False)] = False

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise RequestError(f"stream_options must be an object, not {brief(value)}")
        return value


class Body(BaseModel):
    """What both kinds of completion share. Its extra fields are the sampling keywords that were given."""

    model_config = ConfigDict(extra="allow", frozen=True)
    sampling_names: ClassVar[frozenset[str]] = frozenset(KEYWORDS)

    model: str | None = None
    stream: Flag = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    return_token_ids: Flag = False
    n: Count = 1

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

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        """The keywords of `Sampling`, with OpenAI's defaults. `context` is the model's, in tokens."""
        keywords: dict[str, Any] = {"temperature": 1, **(self.model_extra or {})}
        if isinstance(seed := keywords.get("seed"), int) and -(2**63) <= seed < 0:  # OpenAI's are signed
            keywords["seed"] = seed + 2**64
        if keywords.get("top_p") == 0 and keywords["top_p"] is not False:  # leaves only the best token
            Sampling(temperature=keywords["temperature"])  # a bad one is still refused
            keywords |= {"top_p": 1, "temperature": 0}
        return keywords

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Also drops the fields that are accepted and have no effect."""
        kept = {}
        for name, value in fields.items():
            if name in _ONLY_VALUES and value not in _ONLY_VALUES[name]:
                raise Refusal(f"{name}={brief(value)} is not supported; leave it out", param=name)
            if name in cls.model_fields or name in cls.sampling_names:
                kept[name] = value
            elif name not in _ONLY_VALUES and name not in _IGNORED:
                raise Refusal(f"the field {brief(name)} is not supported here; leave it out", param=name[:64])
        return kept

    @field_validator("model", mode="before")
    @classmethod
    def _is_the_served_model(cls, model: object, info: ValidationInfo) -> str:
        return check_model(model, str(info.context))


class CompletionBody(Body):
    """For /v1/completions, where `logprobs` is the number of top logprobs."""

    sampling_names = Body.sampling_names - {"top_logprobs"}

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


class ChatBody(Body):
    """For /v1/chat/completions."""

    messages: Any
    tools: Any = None
    tool_choice: str = "auto"
    chat_template_kwargs: Any = None
    continue_final_message: Flag = False
    add_generation_prompt: Flag = True  # vLLM's clients must send it with continue_final_message
    max_completion_tokens: Any = None  # the newer name of max_tokens
    logprobs: Flag = False

    def sampling_keywords(self, context: int) -> dict[str, Any]:
        max_tokens = context if self.max_completion_tokens is None else self.max_completion_tokens
        return {"max_tokens": max_tokens} | super().sampling_keywords(context)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        given, limit = self.model_extra or {}, self.max_completion_tokens
        if limit is not None and given.get("max_tokens", limit) != limit:
            raise Refusal("max_tokens and max_completion_tokens differ; give only one", param="max_tokens")
        if "add_generation_prompt" in self.model_fields_set and (
            self.add_generation_prompt == self.continue_final_message
        ):
            raise Refusal(
                "add_generation_prompt must be the opposite of continue_final_message; leave it out",
                param="add_generation_prompt",
            )
        if given.get("top_logprobs") and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs=true", param="top_logprobs")
        return self
