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


class Diverged(UserError):
    """Training ended because its loss or its gradient was no longer finite."""


class Interrupted(KeyboardInterrupt):
    """Training was stopped, and has saved. The same call or command resumes it."""


def without_credentials(text: str) -> str:
    """`text` less the user name and password of every URI in it."""
    return re.sub(r"(?<=://)[^\s?#]*@", "", text)


def nearest(name: str, choices: Iterable[str]) -> str:
    """The choices that look most like `name`, ready for a message."""
    return ", ".join(difflib.get_close_matches(name, list(choices), n=3, cutoff=0))


def first_few(names: Iterable[str], limit: int = 20) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
