"""What the flags of `cudarun serve` say about the server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cudarun.checks import brief
from cudarun.errors import RequestError
from cudarun.openai_api.options import ApiOptions

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")


@dataclass(frozen=True, kw_only=True)
class Options(ApiOptions):
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise RequestError("--api-key must be one or more ASCII characters, without spaces")
        super().__post_init__()
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise RequestError(
                    "--allow-origin must be '*' or an origin such as http://localhost:3000, in lower case "
                    f"and with no path or final slash, not {brief(origin)}"
                )
