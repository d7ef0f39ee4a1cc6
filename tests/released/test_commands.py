"""The commands and flags of release 0.1.0. A later release may add to them, and may take nothing away."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint

import pytest

from tests.docs import ROOT

LOAD = (
    "-m --model --device --weights --kv-cache --max-context --max-batch --gpu-memory-fraction --prefix-cache "
    "--no-prefix-cache --revision --random-weights --kernel-dir"
)
SAMPLING = (
    "--max-tokens --temperature --top-k --top-p --min-p --repetition-penalty --presence-penalty "
    "--frequency-penalty --logit-bias --seed --stop --stop-token-ids --ignore-eos --top-logprobs"
)
COMMANDS = {
    "generate": f"prompt -B --B --json {LOAD} {SAMPLING}",
    "chat": f"--system --template-kwargs {LOAD} {SAMPLING}",
    "batch": f"input output --workers --ray-address {LOAD} {SAMPLING}",
    "serve": f"--host --port --api-key {LOAD}",
    "doctor": "-m --model",
}
BATCHED_BENCH = f"-npp -ntg -npl -pps --identical --rows --output-format --peer --plot {LOAD}"


def arguments_in(help_text):
    """The names that open each entry of argparse's help, as in "  -m MODEL, --model MODEL  Hub id"."""
    entries = re.findall(r"^  (\S.*?)(?:  |$)", help_text, re.MULTILINE)
    return {form.split()[0] for entry in entries for form in entry.split(", ")}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_installed_script_keeps_its_commands_and_flags(command, capsys):
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["cudarun"]
    main = EntryPoint("cudarun", script, "console_scripts").load()
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(COMMANDS[command].split()) <= arguments_in(capsys.readouterr().out)


def test_the_batched_benchmark_keeps_its_flags():
    command = [sys.executable, ROOT / "bench" / "batched_bench.py", "--help"]
    assert set(BATCHED_BENCH.split()) <= arguments_in(subprocess.check_output(command, text=True))
