import gzip
import io
import json
import os
import shutil
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest

from cudarun import DeviceError, Sampling, cli
from cudarun.batch import lines
from cudarun.batch.fingerprints import Job
from cudarun.batch.records import record_task
from cudarun.batch.tasks import run_tasks
from cudarun.llm import session_of
from tests.batch.jsonl import read_rows, write_lines
from tests.engine.fake_runner import EOS, NAN_TOKEN, FakeRunner, fake_llm
from tests.text.calling import TEMPLATES, tool
from tests.waiting import wait_until

FROZEN = Path(__file__).parent / "frozen"
RECORDS = [
    {"id": "a", "prompt": "Grüß 😀", "max_tokens": 30.0},
    {"id": 2**70, "messages": [{"role": "user", "content": "Hi"}], "template_kwargs": {"tail": ">"}},
    {"prompt": [1, 2, 3], "temperature": 1, "stop": None},
]
HI = [{"role": "user", "content": "Hi"}]
STRICT_LINE = {"messages": HI, "tools": [{"name": "f", "strict": True}]}


def job_digest(model, flags):
    return Job(model, flags, {}).digest


@pytest.fixture
def runners(monkeypatch):
    """Has the command load fake models, and lists their runners."""
    loaded = []

    def load(**options):
        loaded.append(FakeRunner())
        return fake_llm(loaded[-1])

    monkeypatch.setattr(cli.batch, "load", load)
    return loaded


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", RECORDS)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(runners, source, target):
    def run(*flags, source=source, target=target):
        return cli.main(["batch", str(source), str(target), "-m", "a/fake", "--max-tokens", "4", *flags])

    return run


def test_rows_hold_what_generate_gives_in_the_order_of_the_lines(run, target):
    assert run() == 0
    rows, llm = read_rows(target), fake_llm()
    outs = [
        *llm.generate("Grüß 😀", max_tokens=30),
        *llm.chat(RECORDS[1]["messages"], template_kwargs={"tail": ">"}, max_tokens=4),
        *llm.generate([1, 2, 3], temperature=1, seed=rows[2]["seed"], max_tokens=4),
    ]
    assert [(row["line"], row["id"]) for row in rows] == [(1, "a"), (2, 2**70), (3, None)]
    assert rows[0].pop("job") == {"weights": session_of(llm).options.weights}
    for row, out in zip(rows, outs, strict=True):
        assert list(row) == ["line", "id", "text", "token_ids", "finish_reason", "seed", "fingerprint"]
        assert (row["text"], row["token_ids"], row["finish_reason"]) == (out.text, out.token_ids, "length")


def test_lines_have_their_own_grammars_and_one_that_fails_gets_an_error_row(run, source, target):
    grammars = [{"choices": ["no"]}, {"regex": "("}, {"grammar": 'start: "a" /[a&&b]/'}, {"regex": "[0-9]"}]
    write_lines(source, [{"prompt": "a"} | grammar for grammar in grammars])
    run()
    chosen, invalid, midway, digit = read_rows(target)
    assert (chosen["text"], digit["text"].isdigit()) == ("no", True)
    assert "unclosed group" in invalid["error"]
    assert "grammar failed after 1 tokens" in midway["error"]


def test_a_lines_tools_are_enforced_as_chat_enforces_them(run, source, target, monkeypatch):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    llms = [fake_llm(FakeRunner(reply=[*call.encode(), EOS]), template=TEMPLATES["Hermes"]) for _ in range(2)]
    monkeypatch.setattr(cli.batch, "load", lambda **options: llms[0])
    strict = {"tools": [tool("f", None, strict=True)], "max_tokens": 99}
    with_schema = {"tools": [tool("f", {})], "json_schema": {"type": "integer"}, "max_tokens": 99}
    with_regex = {"tools": [tool("f")], "regex": "a"}
    write_lines(source, [{"messages": HI} | fields for fields in (strict, with_schema, with_regex)])
    assert run() == 2
    rows, (out,) = read_rows(target), llms[1].chat(HI, **strict)
    assert (rows[0]["text"], out.tool_calls[0].arguments) == (out.text, {})
    assert rows[1]["text"] == call
    assert "regex would rule out every tool call" in rows[2]["error"]


@pytest.mark.filterwarnings("always")
def test_in_an_unknown_syntax_strict_gets_a_warning_and_a_schema_an_error_row(run, source, target, capsys):
    loose = {"messages": HI, "tools": [tool("f")]}
    write_lines(source, [STRICT_LINE, loose | {"json_schema": {"type": "integer"}}, loose])
    assert run() == 2
    strict, with_schema, plain = read_rows(target)
    assert strict["finish_reason"] == "length"
    assert "'strict' is not enforced" in capsys.readouterr().err
    assert "json_schema would rule out every tool call" in with_schema["error"]
    assert plain["finish_reason"] == "length"


def test_a_bad_grammar_in_the_flags_stops_the_job_before_any_line(run, runners, capsys):
    assert run("--json-schema", '{"type": "text"}') == 2
    assert "json_schema cannot be used" in capsys.readouterr().err
    assert not runners[0].steps


def test_equal_lines_get_their_own_seeds_unless_one_is_given(run, source, target):
    write_lines(source, [{"prompt": "a"}, {"prompt": "a"}, {"prompt": "a", "seed": 0}])
    run()
    assert len({row["seed"] for row in read_rows(target)}) == 3
    target.unlink()
    run("--seed", "5", "--top-logprobs", "2")
    rows = read_rows(target)
    assert [row["seed"] for row in rows] == [5, 5, 0]
    assert (len(rows[0]["logprobs"]), [len(top) for top in rows[0]["top_logprobs"]]) == (4, [2] * 4)


def test_a_bad_line_gets_an_error_row_and_the_rest_run(run, source, target, capsys, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 3000)
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'"a"': "must be a JSON object",
        b"[" * 2000: "not valid JSON",
        b'{"id": 1e999, "prompt": "a"}': "not a finite number",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "%s"}' % (b"a" * 7000): "limit of 3,000 characters",
        b'{"prompt": "%s"}' % (b"a" * 2000): "max_context=1024",
        b'{"id": 7}': "exactly one of",
        b'{"prompt": "a", "messages": []}': "exactly one of",
        b'{"prompt": "a", "tools": [{}]}': "need 'messages'",
        b'{"prompt": ["a", "b"]}': "token id",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"prompt": "a", "temprature": 1}': "did you mean 'temperature'",
        b'{"prompt": [%d]}' % NAN_TOKEN: "not finite",
    }
    source.write_bytes(b"\n".join([*bad, b'{"prompt": "a"}']))
    for _ in "first run", "resumed":
        assert run() == 2
        *failed, good = read_rows(target)
        assert [row["line"] for row in [*failed, good]] == list(range(1, len(bad) + 2))
        for row, message in zip(failed, bad.values(), strict=True):
            assert message in row["error"]
        assert (failed[7]["id"], len(good["text"])) == (7, 4)
        assert "14 of 15 lines failed" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_other_encodings_and_line_ends_read_as_a_clean_file(run, source, target, encoding, newline):
    run()
    clean = read_rows(target)
    target.unlink()
    source.write_bytes(newline.join(json.dumps(r, ensure_ascii=False) for r in RECORDS).encode(encoding))
    assert run() == 0
    numbers = [1, 3, 5] if " " in newline else [1, 2, 3]
    assert read_rows(target) == [row | {"line": n} for row, n in zip(clean, numbers, strict=True)]


def test_an_output_cut_anywhere_resumes_to_the_same_bytes(run, runners, target):
    run()
    whole = target.read_bytes()
    row = whole.index(b"\n")
    for cut in [*range(13), *range(row - 1, row + 13), len(whole) - 1]:
        target.write_bytes(whole[:cut] + b"\0" * (cut % 2) * 9)
        runners.clear()
        assert run("--max-batch", "3") == 0
        assert target.read_bytes() == whole
        started = sum(len(step.starts) for runner in runners for step in runner.steps)
        assert started == 3 - whole[: cut + 1].count(b"\n")


def test_a_finished_output_loads_no_model_and_new_lines_extend_it(run, runners, source, target):
    assert (run(), run(), len(runners)) == (0, 0, 1)
    write_lines(source, [*RECORDS, {"prompt": "more"}])
    assert (run(), len(read_rows(target))) == (0, 4)


def test_the_output_of_another_input_model_or_settings_is_refused_untouched(
    run, source, target, tmp_path, capsys
):
    run()
    whole = target.read_bytes()

    def check(*flags, content=whole[:-5], **paths):
        target.write_bytes(content)
        assert run(*flags, **paths) == 2
        assert "belongs to another run" in capsys.readouterr().err
        assert target.read_bytes() == content

    check("-m", "a/other")
    check("--temperature", "0.5")
    check("--kv-cache", "int8")
    check(source=write_lines(tmp_path / "other", [RECORDS[0], {"prompt": "changed"}, RECORDS[2]]))
    check(source=write_lines(tmp_path / "other", RECORDS[:1]))
    for content in b"my notes", b"my notes\n", source.read_bytes(), whole.splitlines(True)[0] * 2:
        check(content=content)
    check(content=b'{"line": 1, "note": "mine"}')
    check("-m", "a/other", content=whole.splitlines()[0])
    assert run(target=source) == 2
    assert read_rows(source) == RECORDS


def test_a_local_model_counts_by_content_not_by_path(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    assert job_digest(str(copy), {}) == job_digest(model, {})
    digests = set()
    for fill in b"ab":
        (copy / "model.safetensors").write_bytes(bytes(10**5) + bytes([fill]) * 10**6 + bytes(10**5))
        digests.add(job_digest(str(copy), {}))
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("named", "changed"),
    [
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf"),
        ("", "special_tokens_map.json"),
        ("", "additional_chat_templates/tool_use.jinja"),
    ],
)
def test_every_file_that_loading_reads_counts(tmp_path, named, changed):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "m-00001-of-00002.gguf").write_text("header")
    digests = set()
    for content in "ab":
        (tmp_path / changed).write_text(content)
        digests.add(job_digest(str(tmp_path / named), {}))
    assert len(digests) == 2


def test_an_output_of_the_first_release_still_resumes(run, target):
    """These files are never regenerated. The output ends in half a row."""
    frozen = (FROZEN / "output.jsonl").read_bytes()
    target.write_bytes(frozen)
    assert run("--kv-cache", "int8", "--stop", "!", source=FROZEN / "input.jsonl") == 2
    assert target.read_bytes().startswith(frozen[: frozen.rindex(b"\n")])
    assert [(row["line"], "error" in row) for row in read_rows(target)] == [
        (1, False),
        (3, True),
        (4, False),
        (5, False),
    ]
    assert job_digest(str(FROZEN / "model"), {}) == "8207ec3497f1e6d3"


def test_an_output_of_the_first_release_goes_on_without_enforcing_strict_tools(
    run, source, target, monkeypatch
):
    runner = FakeRunner()
    monkeypatch.setattr(cli.batch, "load", lambda **options: fake_llm(runner, template=TEMPLATES["Hermes"]))
    unenforceable = {"messages": HI, "tools": [tool("f", {"not": {}}, strict=True)]}
    write_lines(source, [STRICT_LINE, STRICT_LINE, unenforceable])
    write_lines(target, [{"line": 1, "fingerprint": "ad55fdb59b2295ac"}])  # as that release computed it
    assert run() == 0
    assert [row["finish_reason"] for row in read_rows(target)[1:]] == ["length"] * 2
    assert "sample" not in runner.calls


def test_an_output_of_the_first_release_with_undecodable_lines_still_resumes(run, source, target):
    source.write_bytes(b'{"prompt": "caf\xe9"}\n\xe4\xb8 \xff\xfe\xef\xbf\xbd\xf0\x9f\x98\n{"prompt": "a"}\n')
    marks = ["56507b13123daa9b", "7cbcb5d9a6a81bf1"]  # as that release computed them
    write_lines(target, [{"line": n, "error": "", "fingerprint": mark} for n, mark in enumerate(marks, 1)])
    assert run() == 2
    assert [(row["line"], "error" in row) for row in read_rows(target)] == [(1, True), (2, True), (3, False)]


@pytest.mark.parametrize("damage", [b"\n", "\ud83d\n".encode("utf-16-le", "surrogatepass")])
def test_damaged_utf_16_is_refused_before_any_line_runs(run, source, target, capsys, damage):
    source.write_bytes('{"prompt": "a"}\n'.encode("utf-16-le") + damage)
    assert (run(), target.exists()) == (2, False)
    assert f"{source} is not valid UTF-16-LE" in capsys.readouterr().err


def test_a_missing_input_leaves_no_output(run, tmp_path, target):
    assert (run(source=tmp_path / "absent"), target.exists()) == (1, False)


def test_a_second_run_cannot_write_the_same_output(run, target, capsys):
    fcntl = pytest.importorskip("fcntl")
    with target.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert run() == 2
    assert "another run is writing" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_says_how_to_go_on(run, capsys):
    assert run(target="/dev/full") == 1
    assert "run the same command to resume" in capsys.readouterr().err


def test_a_device_fault_stops_the_run_and_blames_no_line(run, target, monkeypatch):
    def fail(step):
        raise DeviceError("illegal address")

    runner = FakeRunner()
    runner.before_submit = fail
    monkeypatch.setattr(cli.batch, "load", lambda **options: fake_llm(runner))
    assert (run(), target.read_bytes()) == (1, b"")


def test_an_endless_input_is_read_only_a_little_ahead_of_the_output():
    session, read = session_of(fake_llm(FakeRunner(max_batch=2))), []

    def tasks():
        while True:
            read.append(None)
            yield record_task(
                session, Sampling(), {"prompt": "a", "max_tokens": 900 if len(read) == 1 else 1}
            )

    results = run_tasks(session, tasks())
    for written in range(200):
        next(results)
        assert len(read) - written <= 64


def test_a_killed_run_resumes_with_every_row_once(model, source, target):
    write_lines(source, [{"id": i, "prompt": f"p{i}"} for i in range(200)])
    arguments = ["batch", str(source), str(target), "-m", model, "--random-weights", "--device", "cpu"]
    with subprocess.Popen(
        [sys.executable, "-m", "cudarun", *arguments, "--max-tokens=16", "--max-batch=1"]
    ) as process:
        try:
            wait_until(lambda: target.exists() and target.stat().st_size)
        finally:
            process.kill()
    assert target.read_bytes().count(b"\n") < 200
    assert cli.main([*arguments, "--max-tokens=16"]) == 0
    assert [row["id"] for row in read_rows(target)] == list(range(200))


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (json.dumps(RECORDS).encode(), "a JSON array"),
        (json.dumps(RECORDS, indent=2).encode("utf-16"), "a JSON array"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "a JSON array"),
        (json.dumps(RECORDS[0], indent=2).encode(), "JSON spread over several lines"),
        (b'id,prompt\r\n1,"Hi, you"\r\n', "CSV"),
        (b"prompt\nHi\n", "plain text or CSV"),
        (b'id,prompt\n1,"write code:\n{\n}"\n', "CSV"),
        (b"PAR1\x15\x04\n{}\nPAR1", "a Parquet file"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0), "compressed with gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_in_one_line_and_leaves_no_output(run, source, target, capsys, content, kind):
    source.write_bytes(content)
    assert (run(), target.exists()) == (2, False)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{source} is {kind}" in line


@pytest.mark.parametrize("first", ["id,prompt", "[1, 2]", '{"prompt": '])
def test_a_bad_first_line_is_not_taken_for_another_format(run, source, target, first):
    source.write_text(first + '\n{"prompt": "a"}')
    assert run() == 2
    assert ["error" in row for row in read_rows(target)] == [True, False]


def test_a_dash_is_standard_input_or_output(run, source, target, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run()
    with source.open("rb") as file:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file))
        assert run(source="-", target="-") == 0
    assert (capsys.readouterr().out, Path("-").exists()) == (target.read_text(), False)
    assert (run(target="./-"), Path("-").read_text()) == (0, target.read_text())


SPELLINGS = ["", "--temperature 0", "--top-k -1 --top-p 1 --kv-cache f16 --revision main --logit-bias {}"]


@pytest.mark.parametrize(("first", "second"), list(permutations(SPELLINGS, 2)))
def test_a_run_resumes_to_the_same_bytes_however_its_defaults_are_spelt(run, target, first, second):
    run(*first.split())
    whole = target.read_bytes()
    target.write_bytes(whole.splitlines(True)[0])
    assert (run(*second.split()), target.read_bytes()) == (0, whole)


def nested_line(depth):
    return f'{{"id": {"[" * depth}{"]" * depth}, "prompt": "a"}}\n'


def test_nesting_past_the_limit_is_a_bad_line_and_the_output_resumes(run, source, target):
    source.write_text("".join(map(nested_line, [127, 128, *range(900, 1010)])))
    for _ in "first run", "resumed":
        assert run() == 2
        good, *bad = read_rows(target)
        assert ("error" in good, len(bad), all("error" in row for row in bad)) == (False, 111, True)
        assert "limit of 128 levels" in bad[0]["error"]


def test_deep_lines_and_spelt_defaults_in_an_output_of_the_first_release_resume(run, source, target):
    """That release ran with --temperature 0, and took the first id as JSON and the second line as text."""
    source.write_text(nested_line(975) + nested_line(995) + nested_line(1))
    rows = (
        f'{{"line": 1, "id": {"[" * 975}{"]" * 975}, "fingerprint": "f98902fe04a836a8"}}\n'
        '{"line": 2, "id": null, "error": "", "fingerprint": "17ea608f0282085d"}\n'
    )
    target.write_text(rows)
    assert run() == 2
    assert json.loads(target.read_text().removeprefix(rows))["id"] == []
