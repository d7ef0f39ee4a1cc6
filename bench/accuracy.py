"""Compares cudarun's logits with float32 transformers, on a short text and a long one.

    python bench/accuracy.py [MODEL ...]

The long text is the first 4,096 tokens of Python's reference on special method names. Both sides get
cudarun's token ids. Exits with 1 if a format exceeds its limit.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import cudarun

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
KL_LIMITS = {
    ("int8", "f16"): 0.004,
    ("q8_0", "f16"): 0.006,
    ("int8", "int8"): 0.01,
    ("bf16", "f16"): 0.001,
    ("q8_0", "int8"): 0.01,
    ("bf16", "int8"): 0.01,
}
PERPLEXITY_LIMIT = 0.02
LONG_TOKENS = 4096
TEXTS = [Path(__file__).with_name("accuracy.txt").read_text(encoding="utf-8"), topics["specialnames"]]
HEADINGS = ["Model", "Weights", "KV cache", "KL, short", "KL, long", "Perplexity, long"]
HEADINGS += ["Logprob error, mean", "Worst", "Within limits"]  # the errors are the long text's
TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compare(llm, reference, ids):
    """The mean KL, and for each token of the text, how far its logprob is below the reference's."""
    tokens = torch.tensor(ids, device=TORCH_DEVICE)
    with torch.inference_mode():
        expected = reference(tokens[None]).logits[0].double().log_softmax(-1)
    found = torch.from_numpy(llm.logits(ids)).to(TORCH_DEVICE).double().log_softmax(-1)
    difference = expected - found
    divergence = (expected.exp() * difference).sum(-1).mean()
    return divergence.item(), difference[:-1].gather(1, tokens[1:, None])


def merge_random_adapter(reference, folder):
    """Saves an adapter for every matrix of the layers, and returns the model that PEFT merges it into."""
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(reference, lora)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload()


def report(model, reference, **keywords):
    """Prints a row for each format, and yields whether it is within its limits."""
    reference.to(TORCH_DEVICE)
    for (weights, kv_cache), limit in KL_LIMITS.items():
        with cudarun.load(model, weights=weights, kv_cache=kv_cache, **keywords) as llm:
            (short, _), (long, gaps) = (
                compare(llm, reference, llm.tokenizer.encode(text)[:LONG_TOKENS]) for text in TEXTS
            )
        perplexity = gaps.mean().expm1().item()
        within = short <= limit and long <= limit and abs(perplexity) <= PERPLEXITY_LIMIT
        figures = f"{short:.5f} | {long:.5f} | {perplexity:+.2%} | {gaps.abs().mean():.3f}"
        figures += f" | {gaps.abs().max():.2f} | {'yes' if within else 'NO'}"
        print(f"| {Path(model).name} | {weights} | {kv_cache} | {figures} |", flush=True)
        yield within


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--random-adapter", action="store_true", help="both sides merge one LoRA adapter")
    options = parser.parse_args()
    print("|", " | ".join(HEADINGS), "|")
    print("| --- " * len(HEADINGS) + "|")
    verdicts = []
    for model in options.models:
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        with tempfile.TemporaryDirectory() as folder:
            adapter = folder if options.random_adapter else None
            if adapter:
                reference = merge_random_adapter(reference, adapter)
            verdicts += report(model, reference, device=options.device, adapter=adapter)
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
