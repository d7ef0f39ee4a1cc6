import re
from pathlib import Path

import pytest

from tests.harness import HarnessDevice

TOUR = Path(__file__).parents[2] / "docs" / "tour.ipynb"


def test_the_tour_runs_on_a_small_model(tiny, device, monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("CUDARUN_MODEL", str(tiny[0]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(TOUR, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    before, after = re.search(r"Without expert .*: perplexity (\S+) becomes (\S+)", printed).groups()
    assert before != after
    if isinstance(device, HarnessDevice):
        assert (printed.count("Skipped: this cell needs a GPU"), pictures) == (6, 2)
    else:
        assert (printed.count(": True"), pictures) == (3, 3)
        assert '"totl" is undefined' in printed
