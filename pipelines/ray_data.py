"""Running the tasks of `prepare` on Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import ray.data

from yoloformer.support.errors import UserError
from yoloformer.support.process_state import attribute, log_level

T = TypeVar("T")


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    """Datasets that are made within it keep their order, and print nothing."""
    context = ray.data.DataContext.get_current()
    with (
        attribute(context.execution_options, "preserve_order", True),
        attribute(context, "enable_progress_bars", False),
        attribute(context, "print_on_execution_start", False),
        log_level("ray.data", logging.ERROR),
    ):
        yield


def on_ray_data(tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    """The tasks' results, in order. A task on a lost node is run again elsewhere."""
    blocks = ray.data.from_items([{"task": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    for row in blocks.map(_run).iter_rows():
        result = pickle.loads(row["result"])
        if isinstance(result, Exception):
            raise result
        yield result


def _run(row: dict[str, Any]) -> dict[str, bytes]:
    try:
        result = pickle.loads(row["task"])()
    except (UserError, OSError) as error:  # as a value, so that Ray does not bury its message in a traceback
        result = error
    return {"result": pickle.dumps(result)}
