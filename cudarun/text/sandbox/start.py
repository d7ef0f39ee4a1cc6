"""The script that starts a rendering process.

Importing `cudarun` loads NumPy and the whole runtime, which is slow and would use up the process's limit
on memory. So the two packages above this folder are registered empty, and their `__init__` never runs.
"""

import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    for name, folder in zip(("cudarun.text", "cudarun"), Path(__file__).parents[1:], strict=False):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(folder)]

    from cudarun.text.sandbox.renderer import main

    main()
