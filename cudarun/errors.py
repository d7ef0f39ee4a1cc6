"""The errors that cudarun raises."""


class CudarunError(Exception):
    """Base of every error that cudarun raises on purpose."""


class CheckpointError(CudarunError):
    """The model is missing, damaged or unsupported."""


class RequestError(CudarunError, ValueError):
    """A prompt, setting or argument is invalid."""


class UnknownKeywordError(RequestError, TypeError):
    """Also what Python raises for a keyword that a function does not have."""


class DeviceError(CudarunError):
    """The GPU is missing, too small, or has failed."""
