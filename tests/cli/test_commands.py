import io
import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from tokenizers import AddedToken

import cudarun
from cudarun import cli
from tests.engine.fake_runner import EOS, FakeRunner, fake_llm
from tests.test_loading import save_with_text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_with_text(folder)
    return str(folder)


@pytest.fixture
def fake(monkeypatch):
    """Has the command load a model that always says "ok", and returns its runner."""
    runner = FakeRunner(reply=[*b"ok", EOS])
    for command in cli.generate, cli.chat:
        monkeypatch.setattr(command, "load", lambda **options: fake_llm(runner, max_context=64))
    return runner


def prompts_of(runner):
    return [bytes(start.prompt.tolist()).decode() for step in runner.steps for start in step.starts]


def test_every_sampling_flag_means_what_its_keyword_does(folder, capsys):
    flags = (
        "--max-tokens 9 --temperature 0.9 --top-k 50 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.2 "
        '--presence-penalty 0.5 --frequency-penalty 0.5 --logit-bias {"65":3} --seed 0 --stop xx --stop yy '
        "--stop-token-ids 1 2 --ignore-eos --top-logprobs 1 -B 2 --json --no-prefix-cache --max-batch 2"
    )
    assert cli.main(["generate", "Hi", "--model", folder, "--device", "cpu", *flags.split()]) == 0
    sampling = cudarun.Sampling(
        max_tokens=9,
        temperature=0.9,
        top_k=50,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.2,
        presence_penalty=0.5,
        frequency_penalty=0.5,
        logit_bias={65: 3},
        seed=0,
        stop=["xx", "yy"],
        stop_token_ids=[1, 2],
        ignore_eos=True,
        top_logprobs=1,
    )
    outs = cudarun.load(folder, device="cpu").generate("Hi", 2, sampling=sampling)
    assert capsys.readouterr().out.splitlines() == [json.dumps(asdict(out)) for out in outs]


@pytest.mark.parametrize(
    ("arguments", "prompts", "printed"),
    [(["a"], ["a"], "ok\n"), (["a", "b"], ["a", "b"], "[0] ok\n[1] ok\n"), ([], ["piped"], "ok\n")],
)
def test_generate_prints_the_text(fake, monkeypatch, capsys, arguments, prompts, printed):
    monkeypatch.setattr(sys, "stdin", io.StringIO("piped"))
    assert cli.main(["generate", *arguments]) == 0
    assert (prompts_of(fake), capsys.readouterr().out) == (prompts, printed)


def test_chat_keeps_the_conversation_until_it_is_cleared(fake, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb\n/clear\nc\n"))
    assert cli.main(["chat", "--system", "s", "--template-kwargs", '{"tail": ">"}']) == 0
    assert capsys.readouterr().out == "ok\n" * 3
    assert prompts_of(fake) == [
        "system: s\nuser: a\n>",
        "system: s\nuser: a\nassistant: ok\nuser: b\n>",
        "system: s\nuser: c\n>",
    ]


def test_chat_keeps_only_the_answer_if_no_text_marks_the_end_of_the_thought(monkeypatch, capsys):
    markers = [AddedToken(text, special=True) for text in ("<|channel>", "<channel|>")]
    runner = FakeRunner(reply=[EOS + 1, *b"thought\nso", EOS + 2, *b"ok", EOS])
    monkeypatch.setattr(cli.chat, "load", lambda **options: fake_llm(runner, added_tokens=markers))
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\nb\n"))
    assert cli.main(["chat"]) == 0
    assert capsys.readouterr().out == "so\n\nok\n" * 2
    assert prompts_of(runner)[1] == "user: a\nassistant: ok\nuser: b\n"


def test_chat_in_a_terminal_survives_a_message_that_is_too_long(fake, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a" * 100 + "\n" + "a" * 5000 + "\nb\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert cli.main(["chat"]) == 0
    assert capsys.readouterr().err.count("max_context=64") == 2
    assert prompts_of(fake) == ["user: b\n"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("a -B 0", 2, "B must be"),
        ("a --temperature nan", 2, "temperature must be"),
        ("a --top-k many", 2, "invalid int value"),
        ("a --logit-bias {", 2, "invalid JSON value"),
        ("a --colour", 2, "unrecognized arguments"),
        ("a --max-tok 1", 2, "unrecognized arguments"),
        ("aaaa --max-context 3", 2, "max_context=3"),
        ("a --model ./absent", 1, "does not exist"),
        ("a --device cuda:99", 1, ""),
    ],
)
def test_an_error_is_one_line(folder, capsys, arguments, status, message):
    assert cli.main(["generate", "--model", folder, "--device", "cpu", *arguments.split()]) == status
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert line.startswith("cudarun: error: ")
    assert message in line
    assert not printed.out


def test_doctor_prints_the_findings_and_checks_a_model(folder, monkeypatch, capsys):
    monkeypatch.setattr("cudarun.cuda.doctor.diagnose", lambda: [("GPU", "none")])
    assert cli.main(["doctor", "--model", folder]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "GPU     none",
        "Model   qwen3_moe, 2 layers, context 512",
    ]


def test_the_module_runs_and_ends_quietly_when_its_reader_leaves(folder):
    command = [sys.executable, "-m", "cudarun", "generate", "a", "-m", folder, "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 141)
