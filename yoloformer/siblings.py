"""The two packages that ship beside this one."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

SIBLINGS = ("pipelines", "tune")


def import_siblings() -> None:
    """From beside this package: under `python -m` and in Ray's workers, a user's own `tune.py` would come first."""
    for name in SIBLINGS:
        spec = importlib.machinery.PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
        if spec and spec.loader and name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
