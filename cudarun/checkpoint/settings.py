"""Checked access to the settings in a checkpoint, which may hold anything."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cudarun.errors import CheckpointError

_MAX_INTEGER = 1 << 30
_NUMBER_RANGE = (1e-30, 1e30)  # positive and finite in float32


@dataclass(frozen=True)
class Settings:
    """Values under the keys of transformers' config.json. Null counts as absent."""

    file: Path
    values: Mapping[str, Any]
    labels: Mapping[str, str] = field(default_factory=dict)  # what the file calls a key, if it differs
    prefix: str = ""  # what the file puts before the other keys

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def label(self, key: str) -> str:
        """What the file calls the key."""
        return self.labels.get(key, self.prefix + key)

    def refuse(self, key: str, reason: str) -> CheckpointError:
        shown = "missing" if self.get(key) is None else reprlib.repr(self.get(key))
        return CheckpointError(f"{self.file}: {self.label(key)} is {shown}; {reason}")

    def integer(self, key: str, default: int | None = None, *, most: int = _MAX_INTEGER) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            raise self.refuse(key, f"cudarun needs a whole number from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not _NUMBER_RANGE[0] <= value <= _NUMBER_RANGE[1]:
            raise self.refuse(key, "cudarun needs a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (False, True):
            raise self.refuse(key, "cudarun needs true or false")
        return bool(value)

    def integers(self, key: str) -> list[int]:
        """A list of whole numbers, which the file may give as a single one."""
        value = self.get(key, [])
        values = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in values):
            raise self.refuse(key, "cudarun needs a whole number or a list of them")
        return values

    def choice(self, key: str, *allowed: Any) -> Any:
        """One of the allowed values; the first is the default."""
        value = self.get(key, allowed[0])
        if value not in allowed:
            raise self.refuse(key, f"cudarun supports only {', '.join(map(repr, allowed))}")
        return value

    def updated(self, values: Mapping[str, Any], labels: Mapping[str, str] | None = None) -> "Settings":
        return replace(self, values={**self.values, **values}, labels={**self.labels, **(labels or {})})

    def renamed(self, keys: Mapping[str, str]) -> "Settings":
        """Only some values, as {new key: present key} names them. Errors still show the file's keys."""
        values = {new: self.get(key) for new, key in keys.items()}
        return Settings(self.file, values, {new: self.label(key) for new, key in keys.items()})

    def under(self, prefix: str) -> "Settings":
        """The values whose keys have this prefix, by the rest of their keys."""
        values = {key.removeprefix(prefix): self.values[key] for key in self.values if key.startswith(prefix)}
        return Settings(self.file, values, prefix=prefix)

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "cudarun needs a JSON object")
        return replace(self, values=value)
