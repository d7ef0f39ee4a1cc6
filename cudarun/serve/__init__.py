"""The HTTP server. Its modules need the serve extra, but importing this package does not."""

from cudarun.batch.ray_worker import RayWorker  # this package is its public address

__all__ = ["RayWorker"]
