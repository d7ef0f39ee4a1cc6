"""How a prediction reaches its request, from Python, the command line, batch files and the server."""

import numpy as np
import pytest

from cudarun import RequestError, cli
from cudarun.engine.engine import Engine
from cudarun.llm import session_of
from tests.batch.jsonl import read_rows, write_lines
from tests.engine.fake_runner import EOS, VOCAB, fake_llm


@pytest.fixture
def predictions(monkeypatch):
    """That of each request that an engine gets."""
    found, add = [], Engine.add

    def record(engine, request):
        found.append(None if request.prediction is None else request.prediction.tolist())
        add(engine, request)

    monkeypatch.setattr(Engine, "add", record)
    return found


def test_text_is_encoded_without_bos_and_ids_are_taken_as_they_are(predictions):
    with fake_llm(bos_ids=[EOS]) as llm:
        outs = [
            llm.generate("a", max_tokens=3, prediction=p)[0] for p in ("hi", np.array([1, 2]), "", [], None)
        ]
    assert predictions == [[*b"hi"], [1, 2], None, None, None]
    assert len({out.text for out in outs}) == 1


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("a" * (2**20 + 1), "prediction has 1,048,577 characters; the limit is 1,048,576"),
        ([1] * (2**18 + 1), "prediction has 262,145 entries; the limit is 262,144"),
        ([VOCAB], "a token id in prediction must be an integer from 0 to 259"),
        ([-1], "each token id in prediction"),
        (["a"], "each token id in prediction"),
        (7, "prediction must be a string or a list of token ids"),
        ("\ud800", "prediction holds a lone surrogate"),
    ],
    ids=range(7),
)
def test_a_bad_prediction_is_refused_by_name(prediction, message):
    with fake_llm() as llm, pytest.raises(RequestError, match=message):
        llm.generate("a", prediction=prediction)


def test_a_text_needs_a_tokenizer():
    with fake_llm(text=False) as llm, pytest.raises(RequestError, match="give the prediction as token ids"):
        session_of(llm).reader.requests([[1]], 1, None, {"prediction": "a"})


def test_a_batch_takes_it_from_a_line_or_a_flag_and_resumes_without_the_flags(
    tmp_path, monkeypatch, predictions
):
    loaded = []
    monkeypatch.setattr(cli.batch, "load", lambda **options: loaded.append(options) or fake_llm())
    source = write_lines(tmp_path / "in", [{"prompt": "a", "prediction": [5]}, {"prompt": "a"}])
    command = ["batch", str(source), str(tmp_path / "out"), "-m", "a/fake", "--max-tokens", "2"]
    assert cli.main([*command, "--prediction", "b", "--no-speculate"]) == 0
    assert (predictions, loaded[0]["speculate"]) == ([[5], [*b"b"]], False)
    assert (cli.main(command), len(read_rows(tmp_path / "out"))) == (0, 2)


def test_the_server_takes_openais_form(start, predictions):
    openai, server = pytest.importorskip("openai"), start()

    def chat(prediction):
        messages = [{"role": "user", "content": "Hi"}]
        server.client.chat.completions.create(
            model="fake", messages=messages, max_tokens=1, prediction=prediction
        )

    chat({"type": "content", "content": "ab"})
    chat({"type": "content", "content": [{"type": "text", "text": text} for text in "ab"]})
    chat([97, 98])
    assert predictions == [[*b"ab"]] * 3
    for bad in {"type": "file", "content": "a"}, {"type": "content", "content": [{"type": "image"}]}:
        with pytest.raises(openai.BadRequestError, match="prediction="):
            chat(bad)
