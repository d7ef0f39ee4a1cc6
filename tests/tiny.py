"""Tiny random checkpoints, written by transformers, which is also their oracle."""

import copy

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
_GEMMA = {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 12,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_attention_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
# These have tests of their own too: test_windowed_families.py, in tests/checkpoint and tests/cuda.
WINDOWED_FAMILIES = {
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
        "head_dim": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "gemma4": _GEMMA,
    "gemma4_moe": {
        **_GEMMA,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}


def tiny_config(family, **overrides):
    model_type = f"{family}_text" if family in HYBRID_FAMILIES else family
    settings = {"model_type": model_type} | COMMON | (ALL_FAMILIES | WINDOWED_FAMILIES)[family] | overrides
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


def save_tiny(folder, family, **config_overrides):
    """Saves a seeded float32 model without a tokenizer or an EOS, and returns it."""
    config = tiny_config(family, **config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    draw_weights(model, family)
    model.save_pretrained(folder)
    return model


def draw_weights(model, family):
    """Every weight, norms and biases included, is drawn so that it matters: activations and logits
    have a spread of about 1.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.normal_(1, 0.2, generator=generator).mul_(len(weight) ** -0.25)  # no scale follows
        elif name.endswith("router.scale"):
            weight.normal_(1, 0.2, generator=generator).mul_(len(weight) ** 0.5)
        elif "norm" in name or name.endswith("per_expert_scale"):
            adds_one = family in HYBRID_FAMILIES and "linear_attn" not in name
            weight.normal_(0 if adds_one else 1, 0.2, generator=generator)
        elif name.endswith("A_log"):  # some heads remember a few tokens, and others hundreds
            weight.uniform_(-6, 0, generator=generator)
        elif name.endswith("sinks"):
            weight.normal_(2, 1, generator=generator)
        elif name.endswith("bias"):
            weight.normal_(0, 0.5, generator=generator)
        elif family == "gpt_oss" and ".experts." in name:  # transposed, and loud enough to be clamped
            weight.normal_(
                0, (4 if "gate_up" in name else 0.1) * weight.shape[1] ** -0.5, generator=generator
            )
        elif "embed_tokens" in name and not model.config.tie_word_embeddings:
            weight.normal_(0, 1, generator=generator)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.8, generator=generator)
