"""What each value of a GGUF's `tokenizer.ggml.pre` means. The file holds only the name, not the patterns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """How a byte-level tokenizer cuts text into words before it merges."""

    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CASE_SUFFIX = rf"(?i:{_SUFFIX})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_LEAD}\p{{L}}+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SYMBOLS_AND_NEWLINES = rf"{_SYMBOLS}[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# A word that ends where lower case turns to upper. Letters without case, and combining marks such as the
# vowel signs of Hindi and Thai, count as both.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


_GPT2 = _either(_SUFFIX, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, r"\s+(?!\S)", r"\s+")
_QWEN2 = _either(_ANY_CASE_SUFFIX, _WORD, _DIGIT, _SYMBOLS_AND_NEWLINES, _SPACES)
_QWEN35 = _either(
    _ANY_CASE_SUFFIX, rf"{_LEAD}[\p{{L}}\p{{M}}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES
)
_LLAMA3 = _either(_ANY_CASE_SUFFIX, _WORD, _THREE_DIGITS, _SYMBOLS_AND_NEWLINES, _SPACES)
_SEED_CODER = _either(_ANY_CASE_SUFFIX, _WORD, _DIGIT, _SYMBOLS, _SPACES)
_UFAKZEKA = _either(_WORD, _DIGIT, _SYMBOLS_AND_NEWLINES, _SPACES)
_TEKKEN = _either(_CASED_WORD, _DIGIT, rf"{_SYMBOLS}[\r\n/]*", _SPACES)
_GPT4O = _either(rf"{_CASED_WORD}{_ANY_CASE_SUFFIX}?", _THREE_DIGITS, rf"{_SYMBOLS}[\r\n/]*", _SPACES)
_BLOOM = r" ?[^\s()|.,!?…。，、।۔،]+"

_DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
# DeepSeek's letters are those that have case, less lower-case Armenian, Georgian and some rare blocks.
_DEEPSEEK_OMITS = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LETTERS = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_OMITS}]]+"
_DEEPSEEK_SYMBOLS = r"\s?[!-/:-~！-／：-～‘-‟、。]+"

_NAMES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("gpt-2", "a.x-4.0", "granite-docling", "mellum", "mpt", "olmo", "phi-2", "trillion"): PreTokenizer(
        (_GPT2,)
    ),
    ("starcoder", "command-r", "exaone", "minerva-7b", "refact", "smollm"): PreTokenizer((_DIGIT, _GPT2)),
    ("qwen2", "deepseek-r1-qwen", "domyn-edge", "f2llmv2", "kormo", "megrez", "stablelm2"): PreTokenizer(
        (_QWEN2,)
    ),
    ("qwen35",): PreTokenizer((_QWEN35,)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "jina-v5-nano", "midm-2.0"): PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),
    ("minicpm5",): PreTokenizer((_THREE_DIGITS, _LLAMA3), ignore_merges=True),
    ("seed-coder",): PreTokenizer((_SEED_CODER,)),
    ("ufakzeka",): PreTokenizer((_UFAKZEKA,)),
    ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    ("gpt-4o", "kanana2", "llama4"): PreTokenizer((_GPT4O,)),
    ("bloom", "poro-chat"): PreTokenizer((_BLOOM,)),
    ("viking",): PreTokenizer((_BLOOM, _DIGIT)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    ("deepseek-llm",): PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SYMBOLS, r"\s+\z", _DEEPSEEK_ASIAN, _DIGITS)
    ),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _NAMES.items() for name in names}
