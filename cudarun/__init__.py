"""Fast, reproducible LLM inference on hand-written CUDA kernels."""

from cudarun import ops
from cudarun.errors import CheckpointError, CudarunError, DeviceError, RequestError
from cudarun.llm import LLM
from cudarun.loading import generate, load
from cudarun.results import Completion, Delta, Score
from cudarun.sampling import Sampling
from cudarun.text.reply_parts import ToolCall

__all__ = [
    "LLM",
    "CheckpointError",
    "Completion",
    "CudarunError",
    "Delta",
    "DeviceError",
    "RequestError",
    "Sampling",
    "Score",
    "ToolCall",
    "generate",
    "load",
    "ops",
]
