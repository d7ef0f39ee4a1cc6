"""Tiny random checkpoints, written by transformers, which is also their oracle."""

import torch
import transformers

COMMON = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 160,
        "norm_topk_prob": True,
    },
    "qwen3": {},
    "qwen2": {},
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# Through the kernels, these have tests of their own: tests/cuda/test_hybrid.py.
HYBRID_FAMILIES = {
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": {
        **_HYBRID,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "shared_expert_intermediate_size": 96,
    },
}
ALL_FAMILIES = FAMILIES | HYBRID_FAMILIES


def save_tiny(folder, family, **config_overrides):
    """Saves a seeded float32 model without a tokenizer or an EOS, and returns it.

    Every weight, norms and biases included, is drawn so that it matters: activations and logits
    have a spread of about 1.
    """
    hybrid = family in HYBRID_FAMILIES
    settings = COMMON | ALL_FAMILIES[family] | config_overrides
    config = transformers.AutoConfig.for_model(f"{family}_text" if hybrid else family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if "norm" in name:
            adds_one = hybrid and "linear_attn" not in name
            weight.normal_(0 if adds_one else 1, 0.2, generator=generator)
        elif name.endswith("A_log"):  # some heads remember a few tokens, and others hundreds
            weight.uniform_(-6, 0, generator=generator)
        elif name.endswith("bias"):
            weight.normal_(0, 0.5, generator=generator)
        elif "embed_tokens" in name and not config.tie_word_embeddings:
            weight.normal_(0, 1, generator=generator)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(folder)
    return model
