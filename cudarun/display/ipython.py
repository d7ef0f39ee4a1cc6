"""Keeps IPython from holding on to an object, and so to its GPU memory, only because it was shown."""

import re
import sys


def release_shown(kind: type) -> None:
    """Replaces each object of this type in IPython's `Out`, `_` and `_N` with its repr."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    outputs = shell.history_manager.output_hist
    shown = {id(value): repr(value) for value in outputs.values() if type(value) is kind}
    for holder in (outputs, vars(shell.displayhook), shell.user_ns, shell.user_ns_hidden):
        for key, value in list(holder.items()):
            if id(value) in shown and re.fullmatch(r"_{1,3}|_?\d+", str(key)):
                holder[key] = shown[id(value)]
    if (last := shell.last_execution_result) and id(last.result) in shown:
        last.result = shown[id(last.result)]
