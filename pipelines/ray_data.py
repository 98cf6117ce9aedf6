"""Running the tasks of `prepare` on Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ray.data

from yoloformer.errors import UserError

T = TypeVar("T")


def quiet_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def on_ray_data(tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    """The tasks' results, in order. A task on a lost node is run again elsewhere."""
    quiet_ray_data()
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
