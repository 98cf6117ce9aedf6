"""The two packages that ship beside this one."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from yoloformer.support.errors import UserError

SIBLINGS = ("pipelines", "tune")  # each imports those before it


def import_ours(module: str) -> ModuleType:
    """A module of this package or of a sibling, even if the user's folder has a `tune.py` that would come first."""
    package = module.partition(".")[0]
    if package in SIBLINGS:
        for name in SIBLINGS[: SIBLINGS.index(package) + 1]:
            _import_sibling(name)
    return importlib.import_module(module)


def _import_sibling(name: str) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, [str(Path(__file__).parents[2])])
    if not (spec and spec.loader):
        return
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    elif not getattr(sys.modules[name], "SHIPS_WITH_YOLOFORMER", False):
        raise UserError(
            f"This program has imported {sys.modules[name]!r}, and yoloformer needs its own `{name}` under that name. "
            "Rename yours, or use the command line."
        )
