"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from cudarun import loading
from tests.docs import ROOT, examples
from tests.harness import HarnessDevice

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore:running on the CPU")


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        pytest.param("docs/interface.md", marks=pytest.mark.slow),
        pytest.param("docs/exploring.md", marks=pytest.mark.slow),
        "docs/structured-output.md",
        "docs/evaluation.md",
    ],
)
def test_python_examples_run(page, device, monkeypatch, capsys):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(loading, "_last_model", {})
    names = {}
    for block in examples(page):
        if isinstance(device, HarnessDevice) and re.search('needs a GPU|device="cuda"', block):
            compile(block, page, "exec")
        else:
            exec(block, names)
    assert "Paris" in capsys.readouterr().out


@pytest.mark.hub
def test_the_example_of_a_prediction_runs(capsys):
    (block,) = examples("docs/speculation.md")
    exec(block, {})
    assert "width * height" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.slow
def test_command_line_examples_run():
    (block,) = examples("docs/command-line.md", "sh")
    script = f'cudarun() {{ "{sys.executable}" -m cudarun "$@"; }}\n{block}'
    done = subprocess.run(["sh", "-ec", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
    assert "NVRTC" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=os.path.basename)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
