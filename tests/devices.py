"""Loads models onto the test device: the GPU, or the CPU harness."""

from cudarun.checkpoint import open_checkpoint
from cudarun.cuda.runner import CudaRunner
from cudarun.engine.protocol import RunnerOptions
from cudarun.llm import LLM
from cudarun.text import load_tokenizer


def load_on(device, model, *, max_rows=4096, prefix_cache=False, random_weights=False, **options):
    """As cudarun.load, through the kernels. `max_rows` is the size of a prefill chunk."""
    checkpoint = open_checkpoint(model, random_weights=random_weights)
    config, tokenizer = checkpoint.config, load_tokenizer(checkpoint)
    vocab = min(config.vocab_size, tokenizer.vocab_size) if tokenizer else config.vocab_size
    defaults = {"max_context": config.max_context, "max_batch": min(max_rows, 64), "sampled_vocab": vocab}
    options = RunnerOptions(**(defaults | options))
    return LLM(
        checkpoint, tokenizer, CudaRunner(checkpoint, options, device, max_rows), options, prefix_cache
    )
