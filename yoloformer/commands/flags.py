"""Settings as command-line flags."""

import argparse
from collections.abc import Collection
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from yoloformer.api.calls import Device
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


def with_unset(typed: dict[str, Any], *kinds: type[Settings]) -> dict[str, Any]:
    """`none` unsets a setting that may be unset."""
    fields = {name: field for kind in kinds for name, field in settings_of(kind).items()}
    may_be_unset = [name for name, field in fields.items() if NoneType in get_args(field.annotation)]
    return typed | {name: None for name in may_be_unset if typed.get(name) in UNSET_WORDS}


def keywords(arguments: argparse.Namespace, *without: str) -> dict[str, Any]:
    """The flags that were typed, as the text that they were. Defaults and checks are the call's."""
    return {name: value for name, value in vars(arguments).items() if value is not None and name not in without}


def add_choice(parser: argparse.ArgumentParser, flag: str, choices: object, help: str, **options: Any) -> None:
    """`choices` is a `Literal` type."""
    parser.add_argument(flag, metavar="|".join(get_args(choices)), help=help, **options)


def add_device(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "--device", Device, "auto takes CUDA, then Apple's MPS, then the CPU [auto]")
