"""The keys that a report's parts share. docs/profiling.md explains them."""

from typing import Any

Report = dict[str, Any]

# Of machine instructions.
CLASSES = ("multiply", "add", "compare", "shift", "load", "store", "other")
ARITHMETIC = CLASSES[:4]
# Of estimated energy, with their labels.
PARTS = {"arithmetic": "arithmetic", "memory": "memory", "instruction": "instruction overhead"}
# The forms of a model, with their labels.
VIEWS = {
    "written": "as written",
    "compiled": "as compiled",
    "executed": "as executed",
    "ordinary": "ordinary network",
    "ordinary_narrow": "ordinary, same precision",
}
