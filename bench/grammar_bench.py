"""Times decoding with a JSON schema on every sequence, against plain decoding.

    python bench/grammar_bench.py --tokenizer tokenizer.json

Weights are random. The work of a mask grows with the vocabulary, so a tokenizer with fewer tokens than the
shape is filled up with pairs of its own. Every token is drawn at random from those that the schema allows,
which puts the sequences at different places in it.
"""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

from workload import Work, run

import cudarun
from cudarun.llm import session_of

SHAPE = Path(__file__).parents[1] / "weights/qwen3-30b-a3b"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
REPEATS = 3  # the first compiles kernels and captures graphs


def write_model(folder, shape, tokenizer_file):
    """The shape's config with a BPE tokenizer, whose first special token ends a sequence."""
    config = json.loads((shape / "config.json").read_text(encoding="utf-8"))
    tokenizer = json.loads(tokenizer_file.read_text(encoding="utf-8"))
    vocab, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    pieces = list(vocab)
    vocab |= {token["content"]: token["id"] for token in added}
    # Joining short pieces keeps the lengths of the new tokens near those of a real, large vocabulary.
    short, rng = [piece for piece in pieces if len(piece) <= 5], random.Random(0)
    while len(vocab) < config["vocab_size"]:
        vocab.setdefault(rng.choice(short) + rng.choice(short), len(vocab))
    config["eos_token_id"] = min(token["id"] for token in added if token["special"])
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def decode_rate(llm, work):
    return work.batch * work.steps / min(run(llm, work).decode for _ in range(REPEATS))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("-B", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=96)
    arguments = parser.parse_args()
    options = {"device": "cuda", "weights": arguments.weights, "random_weights": True, "prefix_cache": False}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), arguments.shape, arguments.tokenizer)
        with cudarun.load(model=folder, **options) as llm:
            print(f"{session_of(llm).runner.device.name}, {llm.tokenizer}: decoded tokens a second")
            print(f"{'B':>4} {'plain':>9} {'schema':>9} {'kept':>7}")
            for batch in arguments.B:
                work = Work(arguments.prompt, arguments.steps, batch)
                plain, constrained = decode_rate(llm, work), decode_rate(llm, replace(work, schema=SCHEMA))
                print(f"{batch:4} {plain:9,.0f} {constrained:9,.0f} {constrained / plain:7.1%}", flush=True)


if __name__ == "__main__":
    main()
