"""Opens a folder as transformers saves it."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudarun.checkpoint import gpt_oss, hybrid_folder, multimodal
from cudarun.checkpoint.families import FAMILIES, family_name
from cudarun.checkpoint.files import ADAPTER_CONFIG, read_json
from cudarun.checkpoint.model_config import model_config
from cudarun.checkpoint.safetensors_file import INDEX, SINGLE, read_safetensors, weight_files
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.checkpoint.weights import Checkpoint, Naming, locate_tensors, random_tensors
from cudarun.errors import CheckpointError
from cudarun.model.config import EMBEDDING_NAMES, HEAD_NAMES, ModelConfig
from cudarun.model.tensors import to_float32

NAMING = Naming("transformers", layer_prefix="model.layers.{layer}.")
(_EMBEDDING,) = EMBEDDING_NAMES.transformers
(_HEAD,) = HEAD_NAMES.transformers
RECOMPUTED = "rotary_emb.inv_freq"  # old checkpoints store it, and transformers ignores it too
_COMPARED_ROWS = 1024
_USE_ADAPTER = "load its base model, and pass it as adapter="


def open_folder(folder: Path, name: str, random_weights: bool) -> Checkpoint:
    config, fp8_block = read_config(folder, name)
    if random_weights:
        return Checkpoint(name, config, random_tensors(config), folder)
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        raise _lacks(folder, name, f"{SINGLE} or {INDEX}")
    if (folder / ADAPTER_CONFIG).exists():
        warnings.warn(
            f"{name} has an {ADAPTER_CONFIG}, but the adapter is not applied; to use it, {_USE_ADAPTER}",
            stacklevel=2,
        )
    family = FAMILIES[config.family]
    stored = read_safetensors(folder, fp8_block, _skipped_prefixes(config.family))
    if not any(key.startswith("model.") for key in stored):  # saved from the base class, as AutoModel does
        stored = {key if key.startswith("lm_head.") else f"model.{key}": stored[key] for key in stored}
    if family.multimodal:
        stored = multimodal.text_tensors(stored)
    if family.hybrid:
        stored = hybrid_folder.reshaped_tensors(stored)
    if family.transposed_experts:
        stored = gpt_oss.folder_tensors(stored)
    tensors = {key: tensor for key, tensor in stored.items() if not key.endswith(RECOMPUTED)}
    if config.tied_head and _HEAD in tensors:
        if _equal(tensors.setdefault(_EMBEDDING, tensors[_HEAD]), tensors[_HEAD]):
            del tensors[_HEAD]
        else:
            warnings.warn(
                f"{name}: config.json ties the embeddings, but {_HEAD} differs from them; using it as stored",
                stacklevel=2,
            )
            config = replace(config, tied_head=False)
    checkpoint = Checkpoint(name, config, locate_tensors(config, tensors, NAMING, folder), folder)
    return hybrid_folder.restore_values(checkpoint) if family.hybrid else checkpoint


def needed_files(folder: Path, name: str) -> list[str]:
    """The files of weights that `open_folder` reads. Only the settings and the index need be there yet."""
    return weight_files(folder, _skipped_prefixes(family_name(_read_settings(folder, name))))


def _skipped_prefixes(family: str) -> tuple[str, ...]:
    return multimodal.SKIPPED_PREFIXES if FAMILIES[family].multimodal else ()


def _read_settings(folder: Path, name: str) -> Settings:
    file = folder / "config.json"
    if not file.exists():
        if (folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(f"{name} is an adapter, not a whole model; {_USE_ADAPTER}")
        raise _lacks(folder, name, file.name)
    settings = Settings(file, read_json(file))
    return multimodal.text_settings(settings) if FAMILIES[family_name(settings)].multimodal else settings


def read_config(folder: Path, name: str) -> tuple[ModelConfig, tuple[int, int]]:
    """The model's settings, and the size of the blocks that share an FP8 scale."""
    settings, generation = _read_settings(folder, name), folder / "generation_config.json"
    quantization = settings.section("quantization_config")
    method = FAMILIES[family_name(settings)].quant_method
    if quantization.values and quantization.get("quant_method") != method:
        raise quantization.refuse(
            "quant_method", f"use the unquantised model, its {method.upper()} release or a GGUF of it"
        )
    block = quantization.integers("weight_block_size") or [128, 128]
    if len(block) != 2 or not all(1 <= size <= 1 << 30 for size in block):
        raise quantization.refuse("weight_block_size", "cudarun needs two positive numbers")
    if generation.exists():
        more = Settings(generation, read_json(generation)).integers("eos_token_id")
        settings = settings.updated({"eos_token_id": settings.integers("eos_token_id") + more})
    return model_config(settings), (block[0], block[1])


def _lacks(folder: Path, name: str, wanted: str) -> CheckpointError:
    cure = "cudarun needs safetensors weights, or the name of one .gguf file as owner/repo/file.gguf"
    if gguf := min(folder.glob("*.gguf"), default=None):
        cure = f"to load a GGUF, name the file itself, as in {gguf}"
    elif pickled := min(folder.glob("*.bin"), default=None):
        cure = f"{pickled.name} is a pickle, which cudarun never opens: save the model as safetensors"
    return CheckpointError(f"{name} has no {wanted}; {cure}")


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    rows = first.shape[0]
    spans = ((start, min(_COMPARED_ROWS, rows - start)) for start in range(0, rows, _COMPARED_ROWS))
    return all(
        np.array_equal(to_float32(first.rows(*span)), to_float32(second.rows(*span))) for span in spans
    )
