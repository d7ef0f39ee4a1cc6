"""Renders a checkpoint's chat template in a sandbox, in the dialect of Jinja that transformers defines."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cudarun.errors import RequestError
from cudarun.text.markers import Markers


class ChatTemplate:
    """A checkpoint's templates by name. Each compiles on first use, so a broken one only stops chat."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str], markers: Markers) -> None:
        self._sources = sources
        self._named_tokens = named_tokens
        self._markers = markers
        self._compiled: dict[str, Template] = {}

    def render(self, variables: Mapping[str, Any]) -> str:
        """The prompt, with the template's own markers sealed."""
        name = "tool_use" if variables["tools"] and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                f"this model has no {'default ' if self._sources else ''}chat template; "
                "use an instruct model, or format the prompt yourself and call generate"
            )
        tokens = {key: self._markers.seal(text) for key, text in self._named_tokens.items()}
        try:
            if name not in self._compiled:
                self._compiled[name] = self._compile(self._sources[name])
            return self._compiled[name].render({**tokens, **variables})
        except RequestError:
            raise
        except TemplateSyntaxError as error:
            raise RequestError(
                f"this model's chat template is broken at line {error.lineno} ({error.message}); "
                "format the prompt yourself and call generate"
            ) from error
        except Exception as error:  # a template is a program, and can fail in any way
            cause = error if isinstance(error, TemplateError) else f"{type(error).__name__}: {error}"
            raise RequestError(f"the chat template failed on these messages: {_printable(cause)}") from error

    def _compile(self, source: str) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        tree = environment.parse(source)
        for data in tree.find_all(nodes.TemplateData):
            data.data = self._markers.seal(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self._markers.seal(constant.value)
        return environment.from_string(tree)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    options = {key: layout[key] for key in ("separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: object) -> NoReturn:
    raise RequestError(f"the chat template refused these messages: {_printable(message)}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _printable(message: object) -> str:
    """Without seals, which cannot be written out."""
    return str(message).encode(errors="ignore").decode()
