"""Small tokenizers of both kinds, as folders and as GGUF metadata."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from cudarun.text.from_folder import tokenizer_from_folder

CORPUS = ["Hello world, the user and the assistant stop at the end of the system message.\n"] * 4
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTE_LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = ["▁▁", "▁▁▁▁", "ll", "He", "llo", "Hello", "▁Hello", "or", "ld", "▁w", "▁wor", "▁world", "▁▁▁"]
GEMMA_MARKERS = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|tool>", "<tool|>"]
GEMMA_MARKERS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]


def byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=BYTE_LETTERS, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|user|>"])
    backend.add_tokens(["<think>", "</think>"])
    return backend


def sentencepiece_metadata():
    normal = [*PIECES, *"▁Helowrd<>/s"]
    return ggml(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal],
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(normal),
        scores=[0.0] * 259 + [-float(rank) for rank in range(len(normal))],
    )


def sentencepiece():
    """Laid out as Llama 2's tokenizer.json is."""
    vocab = {text: index for index, text in enumerate(sentencepiece_metadata()["tokenizer.ggml.tokens"])}
    backend = Tokenizer(models.BPE(vocab, cuts(PIECES, vocab), unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return adding_bos(backend)


def gemma_style(size=None):
    """Laid out as Gemma 4's tokenizer.json is. Unused tokens fill it up to `size`."""
    normal = [*"▁Helowrd<>/s\n", *PIECES, "\n\n"]
    texts = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal]
    texts += [f"<unused{index}>" for index in range((size or 0) - len(texts) - len(GEMMA_MARKERS))]
    vocab = {text: index for index, text in enumerate(texts)}
    backend = Tokenizer(models.BPE(vocab, cuts(normal, vocab), unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens([*texts[:4], *GEMMA_MARKERS])
    return backend


def adding_bos(backend, template="<s> $A"):
    ends = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    return backend


def cuts(texts, vocab):
    pairs = ((text[:cut], text[cut:]) for text in texts for cut in range(1, len(text)))
    return [(left, right) for left, right in pairs if left in vocab and right in vocab]


def ggml(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def save_tokenizer(folder, backend, **settings):
    """Writes the files, and returns what cudarun reads from them."""
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return tokenizer_from_folder(folder)
