"""Opens a model on the Hub from the headers of its files, so that a refusal need not wait for a download.

Each file of weights gets a stand-in: a sparse file of the same size that holds only the header. The ordinary
loader opens those, so the two can never disagree about what is supported.
"""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from cudarun.checkpoint import gguf_file, safetensors_file
from cudarun.errors import CheckpointError

_CHUNK_BYTES = 1 << 20  # the least that one request asks for
_TIMEOUT_SECONDS = 10
_THREADS = 8


class _Unavailable(Exception):
    """A header could not be fetched. The download will say why, if it fails too."""


class _StandIn:
    """A sparse copy of a file on the Hub."""

    def __init__(self, url: str, path: Path) -> None:
        self._url, self._path = url, path
        self._fetched = range(0)  # the latest run of bytes
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.fill(0, 1)

    def fill(self, start: int, end: int) -> None:
        """Makes sure that these bytes are the real file's."""
        if start in self._fetched and end <= self._fetched.stop:
            return
        continues = self._fetched.start <= start <= self._fetched.stop
        first = self._fetched.stop if continues else start
        data, size = self._request(first, max(end, first + _CHUNK_BYTES))
        with self._path.open("r+b") as file:
            file.truncate(size)
            file.seek(first)
            file.write(data)
        self._fetched = range(self._fetched.start if continues else start, first + len(data))

    def _request(self, start: int, end: int) -> tuple[bytes, int]:
        """The bytes, and the size of the whole file."""
        try:
            headers = build_hf_headers() | {
                "Range": f"bytes={start}-{end - 1}",
                "Accept-Encoding": "identity",
            }
            with get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                size = int(response.headers["Content-Range"].rpartition("/")[2])
                data = response.read() if response.status_code == 206 else b""
        except Exception as error:  # a mirror may ignore ranges, and transports differ between versions
            raise _Unavailable from error
        if len(data) != min(end, size) - start:
            raise _Unavailable
        return data, size


def preview(
    repo: str,
    revision: str | None,
    weight_files: Sequence[str],
    small_files: Sequence[Path],
    check: Callable[[Path], object],
) -> None:
    """Calls `check` on a folder of the small files and of stand-ins, unless the headers cannot be had."""

    def copy_header(name: str) -> None:
        stand_in = _StandIn(hf_hub_url(repo, name, revision=revision), folder / name)
        file_format = gguf_file if name.endswith(".gguf") else safetensors_file
        file_format.fill_header(folder / name, stand_in.fill)

    try:
        with tempfile.TemporaryDirectory(prefix="cudarun-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            for file in small_files:
                shutil.copy(file, folder)
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(copy_header, weight_files))
            check(folder)
    except (_Unavailable, OSError):  # the latter where the temporary folder cannot hold so large a file
        return
    except CheckpointError as error:
        if not isinstance(error.__cause__, OSError):
            raise CheckpointError(str(error).replace(temporary, repo)) from None
