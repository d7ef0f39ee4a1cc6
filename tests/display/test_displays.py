import math
import pickle
import re
import subprocess
import sys
import weakref

import pytest

import cudarun
from cudarun.display.tokens import shaded_html, shaded_text
from cudarun.llm import session_of


@pytest.fixture
def llm(tiny):
    with cudarun.load(tiny[0], device="cpu", weights="q8_0", kv_cache="int8") as llm:
        yield llm


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)


def test_a_model_shows_its_shape_formats_and_memory(llm, tiny):
    parameters = sum(weight.numel() for weight in tiny[1].parameters())
    for shown in (repr(llm), llm._repr_html_()):
        for text in (
            "3 layers, hidden size 64",
            "2 of 8",
            "int8, 1.5 kB a token",
            f"q8_0, {parameters * 4e-6:.1f} MB",
        ):
            assert text in shown
    llm.close()
    assert "closed" in repr(llm)


def test_a_models_name_stays_text(llm):
    session_of(llm).name = "<script>\x1b[2J"
    assert r"&lt;script&gt;\x1b[2J" in llm._repr_html_()
    assert repr(llm).startswith(r"<script>\x1b[2J")


def test_tokens_stay_text_in_a_page_and_a_terminal(terminal):
    tokens = [b"</pre><img>", b"\x1b]0;x\x07\r", "\u202e\x9b".encode(), b"\xff"]
    page, line = shaded_html(tokens, [0] * 4), shaded_text(tokens, [0] * 4)
    assert re.sub("<.*?>", "", page) == r"&lt;/pre&gt;&lt;img&gt;\x1b]0;x\x07\r\u202e\x9b\xff"
    assert re.sub("\x1b\\[[0-9;]*m", "", line) == r"</pre><img>\x1b]0;x\x07\r\u202e\x9b\xff"


def test_less_likely_tokens_are_darker_and_a_split_character_is_one():
    logprobs = [0, math.log(0.5), math.log(0.5), -5]
    page = shaded_html([b"a", b"\xe4\xb8", b"\xad", b"\xe4"], logprobs)
    spans = re.findall(r'p = (.*?)".*?background:#(\w+).*?>(.*?)<', page)
    assert [(p, text) for p, _, text in spans] == [("1", "a"), ("0.25", "中"), ("0.00674", r"\xe4")]
    assert spans[0][1] > spans[1][1] > spans[2][1]


def test_show_uses_colour_in_a_terminal_unless_told_not_to(llm, terminal, capsys, monkeypatch):
    (marker,) = llm.tokenizer.encode("<|im_end|>")
    (completion,) = llm.generate("Hello", max_tokens=2, logit_bias={marker: 100})
    completion.show()
    assert capsys.readouterr().out.count("<|im_end|>\x1b[0m") == 2
    monkeypatch.setenv("NO_COLOR", "1")
    completion.show()
    assert capsys.readouterr().out == "<|im_end|><|im_end|>\n"


def test_a_completion_pickles_with_its_display_and_lets_the_model_go(tiny):
    llm = cudarun.load(tiny[0], device="cpu")
    (completion,) = llm.generate("Hello", max_tokens=5)
    model, tokenizer = weakref.ref(llm), weakref.ref(llm.tokenizer)
    del llm
    copy = pickle.loads(pickle.dumps(completion))
    assert copy == completion
    assert copy._repr_html_() == completion._repr_html_()
    assert "<span" in copy._repr_html_()
    assert model() is None
    assert tokenizer() is None


RERUN = """
import sys, weakref
from IPython import InteractiveShell

shell = InteractiveShell.instance(user_ns={"folder": sys.argv[1]})
def run(cell):
    shell.run_cell(cell, store_history=True).raise_error()

run("import cudarun; kept = cudarun.load(folder, device='cpu'); kept")
models = []
for _ in range(3):
    run("llm = cudarun.load(folder, device='cpu'); llm")
    models.append(weakref.ref(shell.user_ns["llm"]))
    assert [model() is None for model in models] == [True] * (len(models) - 1) + [False]
run("assert _ is llm and kept.generate('a', max_tokens=1) and 'layers' in Out[2]")
"""


def test_rerunning_a_cell_that_shows_a_model_frees_the_old_one(tiny, tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    result = subprocess.run(
        [sys.executable, "-c", RERUN, tiny[0]], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
