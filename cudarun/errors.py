"""The errors that cudarun raises."""


class CudarunError(Exception):
    """Base of every error that cudarun raises on purpose."""


class CheckpointError(CudarunError):
    """The model is missing, damaged or unsupported."""


class RequestError(CudarunError, ValueError):
    """A prompt, setting or argument is invalid."""


class DeviceError(CudarunError):
    """The GPU is missing, too small, or has failed."""
