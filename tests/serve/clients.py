"""Plain HTTP requests to a test's server, and what it runs on."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.engine.fake_runner import FakeRunner


def send(port, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def fetch(*arguments, **headers):
    connection = send(*arguments, **headers)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


def slow_runner(**settings):
    runner = FakeRunner(**settings)
    runner.before_submit = lambda step: time.sleep(0.02)
    return runner


@contextmanager
def serving(model, *flags, setup="pass", random_weights=True):
    """Yields the process and the port of `cudarun serve`. `setup` is Python that runs there first."""
    script = f"{setup}; import runpy; runpy.run_module('cudarun', run_name='__main__')"
    flags = ["--model", model, "--device", "cpu", "--port", "0", *flags] + [
        "--random-weights"
    ] * random_weights
    with subprocess.Popen([sys.executable, "-c", script, "serve", *flags], stderr=subprocess.PIPE) as process:
        try:
            lines = process.stderr if not random_weights else [process.stderr.readline()]  # a download prints
            addresses = (re.search(rb"http://127\.0\.0\.1:(\d+)/v1", line) for line in lines)
            yield process, int(next(filter(None, addresses))[1])
        finally:
            process.kill()
