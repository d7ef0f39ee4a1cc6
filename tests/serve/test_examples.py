"""The Python examples of docs/serving.md and docs/ray.md, pointed at a test's server and model."""

import pytest

from cudarun.batch.ray_cluster import connected
from tests.docs import examples


def run_example(page, replacements):
    source, names = examples(page)[0], {}
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    exec(source, names)
    return names


def test_the_client_example_gets_a_reply(start):
    names = run_example("docs/serving.md", {":8000": f":{start(api_key='secret').port}"})
    names["client"].close()
    assert names["reply"].usage.completion_tokens > 0


@pytest.mark.slow
def test_the_ray_example_answers_each_prompt(model, tmp_path):
    pytest.importorskip("ray")
    with connected(None, 2) as ray:
        ray.data.from_items([{"prompt": "a"}, {"prompt": "b"}]).write_parquet(tmp_path)
        replacements = {
            "prompts/": str(tmp_path),
            '"Qwen/Qwen3-30B-A3B"': f'{model!r}, "random_weights": True, "device": "cpu"',
            "num_gpus=1": "num_gpus=0",
            "size=4": "size=1",
        }
        rows = run_example("docs/ray.md", replacements)["answers"].take_all()
    assert sorted((row["prompt"], row["error"]) for row in rows) == [("a", ""), ("b", "")]
    assert all(len(row["token_ids"]) for row in rows)
