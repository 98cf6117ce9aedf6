"""Finding out how many workers the cluster will hold now, by reserving their places.

A reservation that cannot be met asks the autoscaler for a node. Ray Train's own elastic mode goes on counting a dead
node for a minute, and saves nothing before a resize.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from ray.util import placement_group, placement_group_table, remove_placement_group

from pipelines.capacity import Request, possible_nodes, require_room
from yoloformer.support.terminal import say

POLL_SECONDS = 0.2
SETTLE_SECONDS = 1
FIRST_MESSAGE_SECONDS = 10
MESSAGE_SECONDS = 60
REPLACEMENT_SECONDS = 15 * 60


@contextmanager
def reserving(request: Request, sizes: list[int]) -> Iterator[Callable[[], int]]:
    """Groups of places, each granted whole or not at all. Yields a function that counts the places granted."""
    groups = [placement_group([request.resources] * size) for size in sizes]
    try:
        yield lambda: sum(
            size
            for size, group in zip(sizes, groups, strict=True)
            if placement_group_table(group)["state"] == "CREATED"
        )
    finally:
        for group in groups:
            remove_placement_group(group)


def wait_for_reservations(request: Request, stop: threading.Event) -> int:
    """At least the fewest workers of `request`, or 0 if told to stop meanwhile."""
    min_workers, max_workers = request.workers
    began = time.monotonic()
    messages = count(FIRST_MESSAGE_SECONDS, MESSAGE_SECONDS)
    next_message = next(messages)
    with reserving(request, [min_workers]) as granted:
        while not granted():
            if (waited := time.monotonic() - began) > next_message:
                next_message = next(messages)
                if waited > REPLACEMENT_SECONDS:  # until then a lost node may be replaced by hand
                    require_room(request)
                busy = request.room_on(possible_nodes()) >= min_workers
                cause = "nodes are starting, or other work holds them" if busy else "a lost node must be replaced"
                say(f"Waiting for room for {min_workers} workers of {request}: {cause}.")
            if stop.wait(POLL_SECONDS):
                return 0
        with reserving(request, [1] * (max_workers - min_workers)) as more:
            if more() < max_workers - min_workers:
                time.sleep(SETTLE_SECONDS)
            return min_workers + more()
