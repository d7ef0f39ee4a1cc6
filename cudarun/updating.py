"""Replaces the weights of a loaded model."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cudarun.checkpoint.placement import Placement, Places
from cudarun.checks import brief
from cudarun.dlpack import Tensor, same_memory, view_tensor
from cudarun.errors import RequestError
from cudarun.protocol import WeightWriter
from cudarun.session import Session

Pairs = Mapping[str, Any] | Iterable[tuple[str, Any]]

_UNFINISHED = "update_weights stopped midway, so the weights are a mix of old and new; call it again"
_WANTED = "update_weights takes a mapping from names to tensors, or (name, tensor) pairs"


class _Checked(NamedTuple):
    name: str
    tensor: Tensor
    placement: Placement


def update_weights(session: Session, pairs: Pairs) -> None:
    """Runs on the calling thread, whose iterator, current GPU and current stream these tensors rely on."""
    if isinstance(pairs, Mapping):
        pairs = pairs.items()
    if not isinstance(pairs, Iterable):
        raise RequestError(f"{_WANTED}, not a {type(pairs).__name__}")
    with session.worker.borrow() as engine, contextlib.closing(session.runner.weight_writer()) as writer:
        update = _Update(session, writer)
        # An iterator runs on the caller's GPU, and may put its next tensor in the same memory.
        batches = [list(pairs)] if isinstance(pairs, Collection) else ([pair] for pair in pairs)
        written = 0
        for batch in batches:
            with writer.writing():
                for item in list(update.check(batch)):
                    if not written:
                        engine.suspension = RequestError(_UNFINISHED)
                        engine.forget_prefixes()
                    update.write(item)
                    written += 1
        if not written:
            raise RequestError("update_weights got none of the model's tensors; was an iterator used up?")
        engine.suspension = None


class _Update:
    def __init__(self, session: Session, writer: WeightWriter) -> None:
        self._config, self._stored, self._writer = session.config, session.options.stored, writer
        self._places = Places(session.config)
        self._tied: _Checked | None = None  # the embedding or the head, where they are one matrix

    def check(self, pairs: Iterable[object]) -> Iterator[_Checked]:
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
                raise RequestError(f"{_WANTED}; it was given the item {brief(pair)}")
            name, value = pair
            if self._places.passes_over(name):
                continue
            tensor = view_tensor(name, value, self._writer.reader)
            item = _Checked(name, tensor, self._places.find(name, tensor.shape))
            if self._stored and item.placement.quantized:
                kept = ", ".join(sorted({format.name for format in self._stored.values()}))
                raise RequestError(
                    f"{name} cannot be replaced in a model that keeps {kept} as stored; "
                    "load it with weights='int8', 'q8_0' or 'bf16'"
                )
            if self._config.tied_head and item.placement.parts[0].key.name == "embedding":
                self._check_tied(item)
            yield item

    def _check_tied(self, item: _Checked) -> None:
        other, self._tied = self._tied, item
        if other is None or other.name == item.name or same_memory(other.tensor, item.tensor):
            return
        first, second = self._writer.to_host(other.tensor), self._writer.to_host(item.tensor)
        if not np.array_equal(first, second):
            raise RequestError(
                f"{item.name} differs from {other.name}, but in this model they are one matrix; "
                "give only one of them"
            )

    def write(self, item: _Checked) -> None:
        writer, tensor, placement = self._writer, item.tensor, item.placement
        if placement.is_rearranged or not placement.quantized or tensor.dtype == np.float64:
            tensor = placement.arrange(writer.to_host(tensor).astype(np.float32, copy=False))
        for key, rows in placement.parts:
            if placement.quantized:
                writer.write_matrix(key, tensor, rows)
            else:
                writer.write_floats(key, self._places.floats(key.name, writer.to_host(tensor)))
