"""Runs the shipped CUDA kernels on the CPU, beneath the real launchers. It needs Linux and g++."""

from tests.harness.device import HarnessDevice

__all__ = ["HarnessDevice"]
