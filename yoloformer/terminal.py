"""Output for people. Users' text is never read as markup, and is quoted in the commands that we suggest."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box, progress
from rich.console import Console
from rich.table import Table as Grid

from yoloformer.storage import Location

CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:  # wrapped cells would make a log or a pipe hard to read
    console.width = 500


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[object]]


def say(text: str = "") -> None:
    console.print(_printable(text), soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(_printable(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else _printable(str(cell)) for cell in row))
    console.print(table)
    console.print()


def short(place: Location) -> str:
    """As the user would type it from the current folder."""
    if place.is_local and Path(place.path).is_relative_to(Path.cwd()):
        return str(Path(place.path).relative_to(Path.cwd()))
    return str(place)


def command_line(*words: str | Location) -> str:
    return shlex.join(short(word) if isinstance(word, Location) else word for word in words)


def suggest(*words: str | Location) -> None:
    say(f"Next: {command_line('yoloformer', *words)}")


def progress_bar(count: progress.ProgressColumn | None = None, hidden: bool = False) -> progress.Progress:
    """With the time left. It draws nothing when the output is not a terminal."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        count or progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        transient=True,
        disable=hidden or not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=600,
    )


def _printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
