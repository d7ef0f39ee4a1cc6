"""Joins a Ray cluster, or starts a private one."""

import contextlib
import logging
import os
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from cudarun.errors import CudarunError

# As the ray extra pins them. Ray 2.64 drops `**ray_remote_args`, through which retries are limited.
OLDEST_RAY, NEWEST_RAY = (2, 55), (2, 63)

_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps every service on loopback
}


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Any]:
    """Yields `ray`, joined to a cluster or, with no address, to a private one that calls no other host."""
    with contextlib.ExitStack() as stack:
        if address is None:
            stack.enter_context(_environment(_PRIVATE_ENVIRONMENT))
        try:
            import ray
            import ray.data
        except ImportError as error:
            raise CudarunError(f"{error}; install cudarun with its ray extra") from None
        if not OLDEST_RAY <= tuple(map(int, ray.__version__.split(".")[:2])) <= NEWEST_RAY:
            versions = "{}.{} to {}.{}".format(*OLDEST_RAY, *NEWEST_RAY)
            raise CudarunError(
                f"--workers needs Ray {versions}, and this is {ray.__version__}; "
                "install cudarun with its ray extra"
            )
        if ray.is_initialized():
            yield ray
            return
        options: dict[str, Any] = {"address": address}
        if address is None:
            # Ray reads this from the environment once, and it may have been imported before.
            stack.enter_context(_replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False))
            # With the dashboard and statistics off, Ray still starts this process, and all it does is ask
            # the clouds' metadata addresses where it runs. Looking for TPUs can ask one too.
            stack.enter_context(
                _replaced("ray._private.node:Node", "start_api_server", lambda *_, **__: None)
            )
            options = {
                "address": "local",
                "include_dashboard": False,
                "resources": {"TPU": 0},
                "num_cpus": cpus,
            }
        stack.callback(ray.shutdown)
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:  # Ray raises plain Exceptions
            raise CudarunError(f"Ray cannot {f'reach {address}' if address else 'start'}: {error}") from None
        yield ray


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while. Afterwards, those that Ray has set meanwhile are undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _replaced(owner_name: str, attribute: str, value: object) -> Iterator[None]:
    """Replaces an attribute of a module or a class for a while. It fails if Ray has renamed the attribute."""
    owner = pkgutil.resolve_name(owner_name)
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)
