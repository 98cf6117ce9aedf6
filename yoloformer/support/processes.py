"""Starting helper processes that never import the user's script, so that it needs no `__main__` guard."""

import multiprocessing
import sys
from multiprocessing.context import BaseContext, SpawnContext, SpawnProcess
from types import ModuleType

CAN_FORK = sys.platform == "linux"


def helper_context() -> BaseContext:
    """Helpers run only our own functions."""
    return multiprocessing.get_context("fork") if CAN_FORK else _ContextWithoutMain()


class _ProcessWithoutMain(SpawnProcess):
    def start(self) -> None:
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _ContextWithoutMain(SpawnContext):
    Process = _ProcessWithoutMain
