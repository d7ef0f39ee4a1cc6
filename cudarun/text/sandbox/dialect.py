"""The dialect of Jinja that transformers defines, with seals on the markers that a template writes."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from cudarun.text.sandbox import seals

# The filters that build a new string out of their arguments. The others pass strings on as they are.
_COPYING_FILTERS = (
    *("capitalize", "center", "format", "indent", "join", "lower", "safe"),
    *("title", "tojson", "truncate", "upper", "wordwrap"),
)


class Refusal(Exception):
    """The template called raise_exception."""


class Program:
    """A compiled template. `markers` is a pattern for the text that gets a seal."""

    def __init__(self, source: str, markers: str) -> None:
        self._markers = re.compile(markers)
        environment = _Environment()
        sealer = _Sealer(self._markers)
        tree = sealer.visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))
        self._constants = sealer.constants

    def render(self, named_tokens: Mapping[str, str], variables: Mapping[str, Any], now: datetime) -> str:
        def strftime_now(pattern: str) -> str:
            return now.strftime(pattern)

        tokens = {name: seals.seal(text, self._markers) for name, text in named_tokens.items()}
        return self._template.render({**tokens, **variables, **self._constants}, strftime_now=strftime_now)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("+%*")
    concat = staticmethod(seals.concatenate)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.globals.update(raise_exception=_refuse)
        self.filters.update(tojson=_to_json, replace=_replace, _concatenate=_concatenate)
        self.filters.update({name: _following(self.filters[name]) for name in _COPYING_FILTERS})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and not isinstance(left, Markup) and not isinstance(right, Markup):
            return left + right
        return seals.follow(self.binop_table[operator], left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        text = getattr(method, "__self__", None)
        if type(text) not in (str, seals.Sealed) or method.__name__ in vars(seals.Sealed):
            return super().call(context, function, *arguments, **keywords)
        keywords.pop("_loop_vars", None)  # Jinja's own, which its `call` takes out
        keywords.pop("_block_vars", None)
        if method.__name__ == "replace":
            return seals.replace(str(text), *arguments, **keywords)

        def call_on(receiver: str, /, *arguments: Any, **keywords: Any) -> Any:
            return self.getattr(receiver, method.__name__)(*arguments, **keywords)

        return seals.follow(call_on, text, *arguments, **keywords)


class _Sealer(NodeTransformer):
    """Turns each literal that holds a marker into a variable, since compiled literals are plain strings."""

    def __init__(self, markers: re.Pattern[str]) -> None:
        self.constants: dict[str, str] = {}
        self._markers = markers

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return self._literal(node, node.value)

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return self._literal(node, node.data)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        operands = nodes.List([self.visit(operand) for operand in node.nodes], lineno=node.lineno)
        return nodes.Filter(operands, "_concatenate", [], [], None, None, lineno=node.lineno)

    def _literal(self, node: nodes.Node, value: object) -> nodes.Node:
        if not isinstance(value, str) or not self._markers.search(value):
            return node
        name = f"_literal_{len(self.constants)}"
        self.constants[name] = seals.seal(value, self._markers)
        return nodes.Name(name, "load", lineno=node.lineno)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _following(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(functools.partial(seals.follow, function), function)


def _concatenate(operands: list[object]) -> str:
    return seals.concatenate(map(str, operands))


def _replace(value: object, old: object, new: object, count: int | None = None) -> str:
    return seals.replace(str(value), str(old), str(new), -1 if count is None else count)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    options = {key: layout[key] for key in ("separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: object) -> NoReturn:
    raise Refusal(message)
