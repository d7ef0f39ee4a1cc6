"""The server's routes and replies in release 0.1.0.

Each line of http_replies.jsonl holds a request, and what that release answered over the fake runner.
The file is never regenerated. A reply may gain keys, and a refusal may become a feature.
"""

import http.client
import json
from contextlib import closing
from pathlib import Path

RECORDED = Path(__file__).with_name("http_replies.jsonl")


def ask(port, route, body):
    """The status, and the reply's JSON: a list of events for a stream, and None for any other text."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request(*route.split(), body)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("content-type")
    if kind.startswith("text/event-stream"):
        events = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        return response.status, [event if event == "[DONE]" else json.loads(event) for event in events]
    return response.status, json.loads(text) if text and kind == "application/json" else None


def without_new_keys(reply, recorded):
    if isinstance(reply, dict) and isinstance(recorded, dict):
        return {key: without_new_keys(reply[key], recorded[key]) for key in recorded if key in reply}
    if isinstance(reply, list) and isinstance(recorded, list) and len(reply) == len(recorded):
        return list(map(without_new_keys, reply, recorded))
    return reply


def test_recorded_requests_get_their_recorded_replies(start):
    port, changed = start(max_context=32).port, []
    cases = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    for case in cases:
        status, reply = ask(port, case["route"], case["body"])
        if (status, without_new_keys(reply, case["reply"])) != (case["status"], case["reply"]):
            changed.append((case, status, reply))
    assert changed == []
    assert {case["status"] for case in cases} == {200, 400, 404, 405}
