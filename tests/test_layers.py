"""The package's imports point one way: down the list of layers."""

import ast
import graphlib
import subprocess
import sys

from tests.docs import ROOT

# From the top down. A package or module may import only those on later lines.
LAYERS = [
    "__main__",
    "cli",
    "serve",
    "batch",
    "openai_api",
    "__init__",
    "loading",
    "llm",
    "continuations explore updating",
    "session",
    "progress prompts",
    "engine",
    "results",
    "display",
    "ops text",
    "cpu cuda",
    "checkpoint protocol",
    "step_costs",
    "model sampling",
    "dlpack json_input keywords",
    "checks host_memory",
    "errors",
]

DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "cudarun").rglob("*.py")
}


def imports_of(module):
    """Every module that it names, even inside a function or only for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def top_level(module):
    return f"{module}.__init__".split(".")[1]


def arrows():
    return {(module, name) for module in MODULES for name in imports_of(module) if name in MODULES}


def test_every_package_has_a_layer():
    assert {top_level(module) for module in MODULES} == DEPTH.keys()


def test_no_import_points_up_or_sideways():
    crossing = [(user, used) for user, used in arrows() if top_level(user) != top_level(used)]
    assert crossing
    assert [(user, used) for user, used in crossing if DEPTH[top_level(user)] >= DEPTH[top_level(used)]] == []


def test_no_modules_import_each_other_in_a_circle():
    sorter = graphlib.TopologicalSorter(dict.fromkeys(MODULES, ()))
    for user, used in arrows():
        sorter.add(user, used)
    assert set(sorter.static_order()) == MODULES.keys()  # a circle raises a CycleError that lists it


def test_the_product_imports_no_test_tools():
    libraries = {name.split(".")[0] for module in MODULES for name in imports_of(module)}
    assert libraries & {"unittest", "pytest", "tests"} == set()


def test_batch_files_and_the_ray_worker_need_no_extra(model, tmp_path):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pydantic', 'fastapi', 'starlette', 'uvicorn', 'ray']))\n"
        "import cudarun.cli, cudarun.serve\n"
        "sys.exit(cudarun.cli.main(sys.argv[1:]))"
    )
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text('{"prompt": "a", "max_tokens": 1}')
    flags = ["-m", model, "--random-weights", "--device", "cpu"]
    subprocess.run([sys.executable, "-c", script, "batch", source, target, *flags], check=True, timeout=60)
    assert '"finish_reason": "length"' in target.read_text()
