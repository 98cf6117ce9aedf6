"""Failures that are reported as one message, and the exit codes that go with them."""

import difflib
import re
from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    BELOW_THRESHOLD = 1
    USER_ERROR = 2
    DIVERGED = 3
    INTERRUPTED = 130


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or flag and the way out."""


class ConflictingSettings(UserError):
    """Settings that are each valid, and cannot be used together."""


def without_credentials(text: str) -> str:
    """`text` less the user name and password of every URI in it."""
    return re.sub(r"(?<=://)[^\s?#]*@", "", text)


def nearest(name: str, choices: Iterable[str]) -> str:
    """The choices that look most like `name`, ready for a message."""
    return ", ".join(difflib.get_close_matches(name, list(choices), n=3, cutoff=0))


def first_few(names: Iterable[str], most: int = 20) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
