"""Compiles a schema, a regex, a list of choices or a Lark grammar for one vocabulary, with llguidance."""

import functools
import json
import re
import threading
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from cudarun.errors import RequestError
from cudarun.sampling import Sampling
from cudarun.text.grammar_trial import exceeded_limit
from cudarun.text.grammar_vocabulary import Vocabulary
from cudarun.text.outline import Outline
from cudarun.text.schema import schema_for_llguidance
from cudarun.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32
_ERROR_CHARACTERS = 400
_LIMITS = LLParserLimits(verbose_errors=False)
# Where a grammar leaves only one text, llguidance would also dictate how that is split into tokens, by
# calling back into Python. With this option a mask holds every token whose bytes fit.
_OPTIONS = '%llguidance {"no_forcing": true}'
_JSON_RULE = "start: %json "
_QUOTED_SOURCE = re.compile(r"\s*(\d+ \||\^+$|<non-verbose)")
_RULE_TEMPERATURE = re.compile(r"^[ \t]*[\w?!-]+ *\[[^\[\]\n]*\btemperature *=", re.MULTILINE)


class GrammarError(RequestError):
    """A grammar could not be compiled, or could not go on in the middle of a sequence."""


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. Each sequence advances a copy of `start`."""

    keyword: str  # the field of Sampling that it came from
    start: LLMatcher
    vocabulary: Vocabulary
    outline: Outline | None = None  # of a JSON schema, whose sequences can share their masks


class GrammarCompiler:
    """Any thread may compile. The vocabulary is prepared for the first grammar."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._compile_once = functools.lru_cache(_CACHED_GRAMMARS)(_compile)

    def compile(self, sampling: Sampling) -> Grammar | None:
        """The grammar that the settings ask for, if any."""
        if isinstance(sampling.json_schema, dict):
            schema = schema_for_llguidance(sampling.json_schema)
            return self._compile_lark("json_schema", _JSON_RULE + schema)
        if sampling.regex is not None:
            return self._compile_lark("regex", f"start: /{regex_to_lark(sampling.regex, 'dw') or '()'}/")
        if sampling.choices is not None:
            literals = map(lark_string, sampling.choices)
            return self._compile_lark("choices", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
        if sampling.grammar is not None:
            if _RULE_TEMPERATURE.search(sampling.grammar):
                raise GrammarError("grammar: a rule's own temperature is not supported; remove it")
            return self._compile_lark("grammar", sampling.grammar)
        return None

    def _compile_lark(self, keyword: str, lark: str) -> Grammar:
        if self._tokenizer is None:
            raise RequestError(f"this checkpoint has no tokenizer, which {keyword} needs; leave it out")
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size, self._eos_ids)
        outcome = self._compile_once(keyword, lark, self._vocabulary)
        if isinstance(outcome, str):
            raise GrammarError(f"{keyword} {outcome}")
        return outcome


def lark_string(text: str) -> str:
    """Lark's strings are JSON's, except that they cannot hold the character DEL as it is."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _compile(keyword: str, lark: str, vocabulary: Vocabulary) -> Grammar | str:
    """The grammar, or what is wrong with it. A fault is returned, so that it is cached too."""
    source = LLMatcher.grammar_from_lark(f"{lark}\n{_OPTIONS}\n")
    # Choices are plain strings, whose cost grows only with their length.
    if keyword != "choices" and (fault := exceeded_limit(source, vocabulary.size, vocabulary.special_names)):
        return f"{fault}; simplify it"
    matcher = LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a grammar that allows no first token
    if matcher.is_error():
        return f"cannot be used: {explain(matcher.get_error())}; correct or simplify it"
    if warnings := matcher.get_grammar_warnings():
        return f"would not be followed in full: {explain(warnings[0])}; remove that"
    if keyword != "json_schema":
        return Grammar(keyword, matcher, vocabulary)
    schema = json.loads(lark.removeprefix(_JSON_RULE))
    return Grammar(keyword, matcher, vocabulary, Outline(schema, vocabulary.reach))


def explain(error: str) -> str:
    """An error of llguidance on one short line, without the source that it quotes."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    lines = (line.strip() for line in error.splitlines() if not _QUOTED_SOURCE.match(line))
    text = " ".join(filter(None, lines))
    if "coerce_one_of" in text:
        return "oneOf is supported only where its branches clearly exclude each other, unlike anyOf"
    half = _ERROR_CHARACTERS // 2
    return text if len(text) <= _ERROR_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
