"""A resumed job goes on with the format of weights and the date that it began with."""

import datetime
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType

import cudarun
from cudarun import cli
from cudarun.batch import files
from cudarun.llm import session_of
from tests.batch.jsonl import read_rows, write_lines
from tests.checkpoint.helpers import save_gguf
from tests.engine.fake_runner import fake_llm
from tests.tiny import save_tiny

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
# By --weights: the fingerprint that release 0.1.0 gave the line {"prompt": "a"} under `run`'s flags.
RELEASED_MARKS = {"": "e7155324c6789589", "q8_0": "9f095b87056fe9a2", "bf16": "7e151e8a133b4117"}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(tmp_path, target):
    def run(*flags, records=({"prompt": "a"}, {"prompt": "b", "top_logprobs": 1})):
        source = write_lines(tmp_path / "in", records)
        return cli.main(["batch", str(source), str(target), "-m", "a/fake", "--max-tokens", "2", *flags])

    return run


@pytest.fixture
def formats(model, monkeypatch):
    """Has the command load a real model on the CPU, and lists the format of each."""
    loaded = []

    def load(weights, **options):
        llm = cudarun.load(model, device="cpu", random_weights=True, weights=weights)
        loaded.append(session_of(llm).options.weights)
        return llm

    monkeypatch.setattr(cli.batch, "load", load)
    return loaded


def weights_flag(name):
    return ["--weights", name] if name else []


def keep_first_row(target):
    whole = target.read_bytes()
    target.write_bytes(whole.splitlines(True)[0])
    return whole


def write_released_row(target, weights):
    write_lines(target, [{"line": 1, "id": None, "text": "", "fingerprint": RELEASED_MARKS[weights]}])


@pytest.mark.parametrize(
    ("first", "second"), [("", ""), ("", "auto"), ("", "q8_0"), ("q8_0", ""), ("bf16", "bf16")]
)
def test_an_output_of_the_first_release_goes_on_in_its_format_and_gains_no_key(
    run, formats, target, first, second
):
    write_released_row(target, first)
    assert (run(*weights_flag(second)), formats) == (0, [first or "q8_0"])
    names = "line id text token_ids finish_reason seed logprobs top_logprobs fingerprint"
    assert list(read_rows(target)[1]) == names.split()


@pytest.mark.parametrize(("first", "second"), [("", "int8"), ("", "bf16"), ("bf16", "")])
def test_an_output_of_the_first_release_is_refused_in_another_format(run, formats, target, first, second):
    write_released_row(target, first)
    assert (run(*weights_flag(second)), formats, len(read_rows(target))) == (2, [], 1)


@pytest.mark.parametrize(
    ("first", "second"), [("", ""), ("", "int8"), ("int8", ""), ("q8_0", ""), ("bf16", "")]
)
def test_a_job_resumes_in_its_own_format_whatever_auto_means_by_then(
    run, formats, target, monkeypatch, first, second
):
    run(*weights_flag(first))
    keep_first_row(target)
    monkeypatch.setattr(
        cudarun.loading, "automatic_formats", lambda _: {"weights": "q8_0" if first else "bf16"}
    )
    assert (run(*weights_flag(second)), formats) == (0, [first or "int8"] * 2)
    assert read_rows(target)[0]["job"] == {"weights": first or "int8"}


@pytest.mark.filterwarnings("ignore:.*has quantised tensors")
@pytest.mark.parametrize(("first", "second"), [("", ""), ("q8_0", ""), ("", "q8_0")])
def test_a_gguf_resumes_as_stored_or_converted_as_it_began(run, target, tmp_path, monkeypatch, first, second):
    model = save_tiny(tmp_path, "llama", num_hidden_layers=1)
    file, kept = save_gguf(tmp_path, model, types=lambda name: GGMLQuantizationType.Q4_0), []

    def load(weights, **options):
        llm = cudarun.load(file, device="cpu", weights=weights)
        kept.append(bool(session_of(llm).options.stored))
        return llm

    monkeypatch.setattr(cli.batch, "load", load)
    records = [{"prompt": [1]}, {"prompt": [2]}]
    run(*weights_flag(first), records=records)
    keep_first_row(target)
    assert read_rows(target)[0]["job"] == {"weights": first or "auto"}
    assert run(*weights_flag(second), records=records) == (2 if second else 0)
    assert kept == ([True] if second else [not first] * 2)


def test_the_first_release_cannot_take_a_job_in_the_new_default_for_its_own(run, formats, target):
    run()
    assert read_rows(target)[0]["fingerprint"] not in RELEASED_MARKS.values()


def test_a_job_is_refused_in_another_format_or_with_pins_that_are_unknown(run, formats, target, capsys):
    run()
    keep_first_row(target)
    assert run("--weights", "q8_0") == 2
    assert "was made with --weights int8" in capsys.readouterr().err
    write_lines(target, [read_rows(target)[0] | {"job": {"weights": "int3"}}])
    assert run() == 2
    assert "this release cannot read" in capsys.readouterr().err


@pytest.fixture
def dated_model(monkeypatch):
    """Has the command load a model whose prompt is the date."""
    template = "{{ strftime_now('%Y-%m-%d') }}"
    monkeypatch.setattr(cli.batch, "load", lambda **options: fake_llm(template=template))


def set_today(monkeypatch, day):
    clock = SimpleNamespace(today=lambda: datetime.date.fromisoformat(day))
    monkeypatch.setattr(files, "datetime", SimpleNamespace(date=clock))


def reply_on(day):
    return fake_llm().generate(day, max_tokens=2)[0].token_ids


@pytest.mark.usefixtures("dated_model")
def test_a_job_keeps_its_first_date(run, target, monkeypatch, capsys):
    records = [{"prompt": "a"}, CHAT, CHAT | {"template_kwargs": {"strftime_now": "1999-12-31"}}]
    set_today(monkeypatch, "2025-01-31")
    run(records=records)
    first, second, third = read_rows(target)
    assert first["job"]["date"] == "2025-01-31"
    assert [second["token_ids"], third["token_ids"]] == [reply_on("2025-01-31"), reply_on("1999-12-31")]
    whole = keep_first_row(target)
    set_today(monkeypatch, "2025-02-01")
    assert run("--date", "2025-02-01", records=records) == 2
    assert "was made with --date 2025-01-31" in capsys.readouterr().err
    assert (run(records=records), target.read_bytes()) == (0, whole)
    target.unlink()
    assert (run("--date", "2025-01-31", records=records), target.read_bytes()) == (0, whole)


def test_a_bad_date_is_refused_before_there_is_an_output(run, target, capsys):
    assert (run("--date", "Monday"), target.exists()) == (2, False)
    assert "--date must be a date" in capsys.readouterr().err
