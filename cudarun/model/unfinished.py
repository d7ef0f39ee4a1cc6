"""The parts of a model that a runner cannot honour yet."""

from dataclasses import fields

from cudarun.errors import CheckpointError
from cudarun.model.config import ModelConfig

# Fields of the blocks' specs, which must have their defaults.
ON_CPU: tuple[str, ...] = ()
ON_GPU = ("out_bias", "post_norm")


def refuse_unfinished(config: ModelConfig, max_context: int, unfinished: tuple[str, ...]) -> None:
    if unfinished is ON_GPU and config.family in ("gpt_oss", "gemma4"):
        raise CheckpointError(f"a GPU cannot yet run a {config.family} model's feed-forward blocks")
    for block in {block for layer in config.layers for block in layer}:
        for field in fields(block):  # type: ignore[arg-type]
            value = getattr(block, field.name)
            if field.name not in unfinished or value == field.default:
                continue
            if field.name != "window":
                raise CheckpointError(f"this device cannot yet run a {config.family} model's {field.name}")
            if value < max_context:
                raise CheckpointError(
                    f"this device cannot yet slide the model's window; load it with max_context={value}"
                )
