"""Three layers over the engine: an HTTP server, batch files, and Ray Data."""

from cudarun.serve.ray_worker import RayWorker

__all__ = ["RayWorker"]
