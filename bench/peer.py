"""Runs llama.cpp's llama-batched-bench on one row of work."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from workload import Timing, Work

# The peer draws each token from rand(), so a constant gives every sequence the same tokens.
CONSTANT_RAND = "int rand(void) { return 1234; }"
ATTEMPTS = 2  # it sometimes exits before its last line is written


def run_peer(program: str, model: str, work: Work) -> Timing:
    """The better of two runs in one process, since the first is cold."""
    context = work.batch * -(-(work.prompt + work.steps) // 256) * 256
    command = [program, "-m", model, "-ngl", "99", "-fa", "on", "-b", "4096", "-ub", "4096"]
    command += ["-c", str(context), "-npp", str(work.prompt), "-ntg", str(work.steps)]
    command += ["-npl", f"{work.batch},{work.batch}", "--output-format", "jsonl"]
    command += ["-pps"] * work.shared_prompt
    with tempfile.TemporaryDirectory() as folder:
        environment = dict(os.environ)
        if work.identical:
            environment["LD_PRELOAD"] = library = str(Path(folder, "rand.so"))
            compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
            subprocess.run(compiler, input=CONSTANT_RAND, text=True, check=True)
        for _ in range(ATTEMPTS):
            try:
                done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            except OSError as error:
                raise SystemExit(f"{program} cannot be run: {error.strerror}") from None
            rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"n_kv_max"')]
            if len(rows) == 2:
                return Timing(min(row["t_pp"] for row in rows), min(row["t_tg"] for row in rows), 0.0)
    raise SystemExit(f"{' '.join(command)} gave {len(rows)} of 2 rows:\n{done.stderr[-1000:]}")
