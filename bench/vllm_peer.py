"""vLLM's side of vllm_bench.py, which runs this file with vLLM's Python. It does not import cudarun.

It loads a shape with random FP8 weights. Then each line of its input is a call, which it times and
answers on the file descriptor that it was given, since vLLM logs to the standard output.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import vllm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# As cudarun draws them. With vLLM's own dummy weights, every token would choose the same experts.
USUAL_SPREAD = 0.02
SPREADS = {"embed": 1.0, "conv1d": 0.5} | dict.fromkeys(["o_proj", "out_proj", "down_proj", "w2_"], 0.002)
CODE_SPREAD = 100.0  # of the FP8 values, which their blocks' scales bring down to the spreads above

# The modules of a layer that Qwen's FP8 checkpoints leave in bf16.
IN_BF16 = ["mlp.gate", "mlp.shared_expert_gate"]
IN_BF16 += [f"linear_attn.{name}" for name in ("conv1d", "in_proj_a", "in_proj_b")]

# vLLM's own sizes end at 512 tokens. Larger graphs spare short prefills and mixed steps their launches.
# docs/performance.md compares the settings.
GRAPH_SIZES = [1, 2, 4, *range(8, 257, 8), *range(320, 1025, 64), *range(1280, 4097, 256)]


def spread_of(name):
    return next((spread for part, spread in SPREADS.items() if part in name), USUAL_SPREAD)


def draw(name, tensor, norms_add_one):
    if "norm" in name:
        tensor.fill_(0 if norms_add_one and "linear_attn" not in name else 1)
    elif name.endswith("weight_scale_inv"):
        tensor.fill_(spread_of(name) / CODE_SPREAD)
    elif name.endswith("weight") and tensor.dtype == torch.float8_e4m3fn:
        largest = torch.finfo(tensor.dtype).max
        codes = torch.empty_like(tensor, dtype=torch.float16).normal_(0, CODE_SPREAD)
        tensor.copy_(codes.clamp_(-largest, largest))
    elif name.endswith("weight"):
        tensor.normal_(0, spread_of(name))


@register_model_loader("spread")  # at import, which vLLM's engine process repeats
class SpreadLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            draw(name, parameter.data, norms_add_one=model_config.hf_config.model_type.startswith("qwen3_5"))


def as_fp8(config):
    layers = range(config["num_hidden_layers"])
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.{name}" for layer in layers for name in IN_BF16],
    }
    return config | {"dtype": "bfloat16", "quantization_config": quantization}


def answer(llm, prompts, lengths):
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    settings = [vllm.SamplingParams(max_tokens=length, **greedy) for length in lengths]
    start = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "tokens": [list(output.outputs[0].token_ids) for output in outputs]}


def main(replies, model, options):
    with tempfile.TemporaryDirectory() as folder, open(int(replies), "w", buffering=1) as pipe:
        config = json.loads(Path(model, "config.json").read_bytes())
        Path(folder, "config.json").write_text(json.dumps(as_fp8(config)))
        fixed = {
            "load_format": "spread",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "cudagraph_capture_sizes": GRAPH_SIZES,
            "gpu_memory_utilization": 0.1,  # only what must be free at the start: the cache's size is given
        }
        llm = vllm.LLM(folder, **fixed | json.loads(options))
        print(json.dumps({"version": vllm.__version__}), file=pipe)
        for line in sys.stdin:
            print(json.dumps(answer(llm, **json.loads(line))), file=pipe)


if __name__ == "__main__":
    main(*sys.argv[1:])
