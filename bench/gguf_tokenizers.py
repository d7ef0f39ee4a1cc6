"""Compares the tokenizers of GGUF files with llama.cpp: its test vectors, and its llama-tokenize.

python bench/gguf_tokenizers.py --peer path/to/llama-tokenize path/to/llama.cpp/models/ggml-vocab-*.gguf
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from cudarun.checkpoint.gguf_file import read_gguf
from cudarun.errors import CheckpointError
from cudarun.text.from_gguf import tokenizer_from_gguf

VECTOR_SEPARATOR = "\n__ggml_vocab_test__\n"
TEXTS = {
    "Indic": "नमस्ते दुनिया, आज १२३४ लोग हिंदी सीख रहे हैं। আমি বাংলায় গান গাই। தமிழ் ஒரு செம்மொழி. తెలుగు ශ්\u200dරී",
    "Thai": "สวัสดีครับ วันนี้อากาศดีมาก ที่นี่มีน้ำ ๑๒๓๔ ลิตร ສະບາຍດີ ភាសាខ្មែរ",
    "Arabic": "مَرْحَبًا بِالْعَالَمِ، كَيْفَ حَالُكَ؟ ١٢٣٤ می\u200cخواهم یہ اردو ہے۔ שָׁלוֹם",
    "CJK": "你好，世界！今天是２０２４年。\u3000東京タワーへ行きました。「ｶﾀｶﾅ」 안녕하세요, 세계 123개",
    "code": "def getHTTPName(x):\r\n\tif x <= 1234567:  # I'M `ok`, it's\n" + " " * 37 + "return a/b\n\n  ",
    "markers": "a<|im_end|> b<|endoftext|>\n c<|eot_id|><|end|>  d<s><fim_prefix><|fim_pad|><EOT>",
}


def failed_vectors(tokenizer, path):
    """The vectors beside `path` that give other ids, and how many vectors there are."""
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(VECTOR_SEPARATOR).split(VECTOR_SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    pairs = zip(texts, lines, strict=True)
    return [text for text, line in pairs if tokenizer.encode(text) != list(map(int, line.split()))], len(
        texts
    )


def peer_ids(peer, path, text):
    command = [peer, "-m", path, "--stdin", "--ids", "--no-escape", "--no-bos"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def compare(path, peer):
    """Prints one line about the file, and returns whether all its ids agree."""
    try:
        tokenizer = tokenizer_from_gguf(read_gguf(path)[0], path.name)
    except CheckpointError as error:
        print(f"{path.name}: refused ({str(error).partition(';')[0]})")
        return True
    tokenizer._bos_ids = []  # the vectors have none
    failed, results = [], []
    if Path(f"{path}.inp").exists():
        failed, count = failed_vectors(tokenizer, path)
        results.append(f"{count - len(failed)} of {count} vectors")
    if peer:
        differing = [
            name for name, text in TEXTS.items() if tokenizer.encode(text) != peer_ids(peer, path, text)
        ]
        results.append(f"{len(TEXTS) - len(differing)} of {len(TEXTS)} texts")
        failed += differing
    print(f"{path.name}: {', '.join(results)}", *([f"; these differ: {failed}"] if failed else []), sep="")
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="GGUFs; vectors lie beside them as .inp and .out")
    parser.add_argument("--peer", help="path to llama-tokenize")
    arguments = parser.parse_args()
    agreed = [compare(path, arguments.peer) for path in arguments.files]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
