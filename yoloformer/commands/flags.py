"""Settings as command-line flags."""

import argparse
from collections.abc import Collection
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from yoloformer.config import Settings, flag_of
from yoloformer.recipes import settings_of

UNSET_WORDS = ("none", "null")


def add_settings(parser: argparse.ArgumentParser, kind: type[Settings], title: str, skip: Collection[str] = ()) -> None:
    groups = {}
    for name, field in settings_of(kind).items():
        if name in skip:
            continue
        section = name.rpartition(".")[0] or title
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        options: dict[str, Any] = {"metavar": "X"}
        if get_origin(field.annotation) is Literal:
            options = {"metavar": "|".join(get_args(field.annotation))}
        elif bool in (field.annotation, *get_args(field.annotation)):
            options = {"metavar": "true|false", "nargs": "?", "const": True}
        default = ":".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        description = (field.description or "") + ("" if default is None else f" [{default}]")
        groups[section].add_argument(
            flag_of(name), dest=name, default=argparse.SUPPRESS, help=description.replace("%", "%%"), **options
        )


def given_settings(arguments: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    """The values that the user typed, by dotted name. `none` unsets a setting that may be unset."""
    typed = vars(arguments)
    return {
        name: None if NoneType in get_args(field.annotation) and typed[name] in UNSET_WORDS else typed[name]
        for name, field in settings_of(kind).items()
        if name in typed
    }


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return value


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cuda", "mps", "cpu"), default="auto")
