"""`cudarun doctor`."""

import platform
import sys
from argparse import ArgumentParser, Namespace

from cudarun.checkpoint import open_checkpoint


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--model", help="also check that this checkpoint opens")


def run(arguments: Namespace) -> int:
    """Reports the GPU, driver, CuPy and NVRTC that were found, or what to install."""
    from cudarun.cuda.doctor import diagnose

    findings = [("Python", f"{platform.python_version()} ({sys.executable})"), *diagnose()]
    width = max(len(label) for label, _ in findings)
    for label, finding in findings:
        print(f"{label:<{width}}  {finding}")
    if arguments.model:
        config = open_checkpoint(arguments.model).config
        summary = f"{config.family}, {len(config.layers)} layers, context {config.max_context:,}"
        print(f"{'Model':<{width}}  {summary}")
    return 0
