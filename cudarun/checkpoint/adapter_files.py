"""Reads a LoRA adapter as PEFT saves it, and refuses the settings that merging would not honour."""

import contextlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from cudarun.checkpoint.files import ADAPTER_CONFIG, read_json
from cudarun.checkpoint.hub_names import parse_hub_name
from cudarun.checkpoint.safetensors_file import map_tensors
from cudarun.checkpoint.settings import Settings
from cudarun.checkpoint.stored import StoredTensor
from cudarun.errors import CheckpointError

MERGE_WITH_PEFT = "merge the adapter with PEFT's merge_and_unload, and load the result"

_WEIGHTS = "adapter_model.safetensors"
# PEFT switches a variant on with a flag, a list or a section. These are read, or matter only to training.
_KNOWN_SWITCHES = {
    *("use_rslora", "rank_pattern", "alpha_pattern", "target_parameters", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("inference_mode", "auto_mapping", "eva_config", "ensure_weight_tying", "runtime_config"),
}
# The others, such as PiSSA, OLoRA and LoftQ, change the base model's weights before training.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# A pattern is a regex from a stranger's file. Within these bounds it cannot take long on a module's name.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MOST_CHARACTERS, _MOST_REPEATS, _MOST_GROUPS = 256, 2, 3

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _ByModule(Generic[_Value]):
    """A setting, with its exceptions for the modules whose names end in a pattern. The first match counts."""

    usual: _Value
    exceptions: list[tuple[re.Pattern[str], _Value]]

    def of(self, name: str) -> _Value:
        return next((value for pattern, value in self.exceptions if pattern.match(name)), self.usual)


class Adapter:
    def __init__(self, folder: Path, name: str) -> None:
        if not (folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(f"{name} has no {ADAPTER_CONFIG}; give the folder that PEFT saved")
        settings = Settings(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG))
        _refuse_variants(settings)
        ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
        self._ranks = _ByModule(
            settings.integer("r", 8), [(_pattern(ranks, key), ranks.integer(key)) for key in ranks.values]
        )
        self._alphas = _ByModule(
            settings.number("lora_alpha", 8),
            [(_pattern(alphas, key), alphas.number(key)) for key in alphas.values],
        )
        self._rank_stabilized = settings.flag("use_rslora")
        parameters = settings.get("target_parameters", [])
        if not isinstance(parameters, list):
            raise settings.refuse("target_parameters", "cudarun needs a list of names")
        self._parameter_endings = tuple(f".{parameter}" for parameter in parameters)
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(settings.get("peft_version")))
        self.peft_version = (int(version[1]), int(version[2])) if version else (0, 0)
        if not (folder / _WEIGHTS).exists():
            raise CheckpointError(
                f"{name} has no {_WEIGHTS}; cudarun never opens a pickle, so save it as that"
            )
        self.file = folder / _WEIGHTS
        self.tensors: Mapping[str, StoredTensor] = map_tensors(self.file, skipped=())

    def rank_and_scale(self, module: str, parameter: str) -> tuple[int, float]:
        """For the parameter, such as "weight", of a module."""
        whole = f"{module}.{parameter}"
        name = whole if f".{whole}".endswith(self._parameter_endings) else module
        rank = self._ranks.of(name)
        return rank, self._alphas.of(name) / (math.sqrt(rank) if self._rank_stabilized else rank)


def open_adapter(adapter: str | os.PathLike[str]) -> Adapter:
    """From a folder or the Hub. A local path wins."""
    name = os.fspath(adapter)
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        return Adapter(path, name)
    hub_name = parse_hub_name(name, None) if isinstance(adapter, str) else None
    if hub_name is None or hub_name.file or hub_name.quantization:
        raise CheckpointError(f"the adapter {name!r} does not exist; give a folder or a Hub id (owner/repo)")
    from cudarun.checkpoint.hub import fetch_files  # a slow import

    return Adapter(fetch_files(hub_name.repo, hub_name.revision, [ADAPTER_CONFIG, _WEIGHTS]), name)


def _refuse_variants(settings: Settings) -> None:
    if settings.get("peft_type") != "LORA":
        raise settings.refuse("peft_type", f"cudarun takes only LORA, so {MERGE_WITH_PEFT}")
    settings.choice("task_type", "CAUSAL_LM")
    settings.choice("bias", "none")
    settings.choice("init_lora_weights", *_PLAIN_INITIALIZATIONS)
    for key, value in settings.values.items():
        if key not in _KNOWN_SWITCHES and value and isinstance(value, bool | list | dict):
            raise settings.refuse(key, f"cudarun takes only plain LoRA, so {MERGE_WITH_PEFT}")


def _pattern(section: Settings, key: str) -> re.Pattern[str]:
    repeats = sum(map(key.count, "*+?{"))
    is_small = len(key) <= _MOST_CHARACTERS and repeats <= _MOST_REPEATS and key.count("(") <= _MOST_GROUPS
    if is_small and not _REPEATED_GROUP.search(key):
        with contextlib.suppress(re.error, OverflowError):
            return re.compile(rf"(.*\.)?({key})$")
    raise CheckpointError(
        f"{section.file}: {key[:80]!r} is not a simple pattern of names; spell the names out"
    )
