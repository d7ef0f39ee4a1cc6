"""Times a new process from its first line to its first token, and reports its memory.

    python bench/startup.py MODEL

Set XDG_CACHE_HOME to an empty folder to include compiling the kernels. Linux only.
"""

import re
import sys
import threading
import time
from pathlib import Path


def host_bytes():
    """Resident memory apart from mapped files, which are the page cache's."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024


def main():
    start, peak = time.perf_counter(), [0]

    def watch():
        while True:
            peak[0] = max(peak[0], host_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    import cudarun
    from cudarun.llm import session_of

    with cudarun.load(sys.argv[1], device="cuda") as llm:
        loaded = time.perf_counter()
        llm.generate(list(range(1, 17)), max_tokens=1)
        print(
            f"loaded in {loaded - start:.1f} s, first token after {time.perf_counter() - start:.1f} s; "
            f"{session_of(llm).runner.weight_bytes / 1e9:.2f} GB of weights on the GPU, "
            f"peak host memory {peak[0] / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()
