"""The `cudarun` command. Each subcommand is a module with `add_flags` and `run`."""

from cudarun.cli.program import main

__all__ = ["main"]
