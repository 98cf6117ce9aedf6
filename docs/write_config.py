"""Writes config.md, and the types of the calls' keywords, from the settings themselves."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from yoloformer.config import Config, ModelConfig, Placement, Settings, flag_of
from yoloformer.dataset.manifest import PrepareOptions
from yoloformer.recipes import NAMED, load_config, settings_of

FILE = Path(__file__).with_name("config.md")
KEYWORDS_FILE = Path(__file__).parents[1] / "yoloformer/api/keywords.py"
KEYWORDS_START = '''"""The settings as typed keywords. `docs/write_config.py` generates this file."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from yoloformer.api.calls import Place
'''
# Where a call takes more than is stored, or the choices depend on the files at hand.
KEYWORD_TYPES = {
    (Config, "init"): "Place | None",
    (ModelConfig, "attention"): "str",
    (ModelConfig, "backbone_weights"): "Place | None",
    (Placement, "workers"): "int | tuple[int, int] | str",
    (PrepareOptions, "classes"): "str | Sequence[str] | None",
}
INTRODUCTION = """# Settings

Each is a flag and a [keyword](python.md), and a run's settings are also keys of a recipe or a sweep.
`none` unsets one that may be unset.
`docs/write_config.py` generates this page.
"""


def shown(value):
    return "" if value in (None, {}) else ":".join(map(str, value)) if isinstance(value, list) else f"{value}".lower()


def section(title, kind, defaults):
    lines = [f"\n## {title}\n", f"| Flag | {' | '.join(defaults)} | Meaning |", "|---" * (len(defaults) + 2) + "|"]
    for name, field in settings_of(kind).items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning = field.description + (f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else "")
        values = (shown(settings.flattened().get(name)) for settings in defaults.values())
        lines.append(f"| `{flag_of(name)}` | {' | '.join(values)} | {meaning} |")
    return "\n".join(lines) + "\n"


def page():
    return (
        INTRODUCTION
        + section("A run", Config, {f"`{name}`": load_config(name) for name in NAMED})
        + section("Placement, which may change on resume", Placement, {"Default": Placement()})
        + section("`prepare`", PrepareOptions, {"Default": PrepareOptions()})
    )


def type_text(annotation):
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return type_text(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, arguments))}]"
    if origin in (Union, UnionType):
        return " | ".join(map(type_text, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(type_text, arguments))}]"
    return "None" if annotation is NoneType else annotation.__name__.replace("Config", "Keywords")


def typed_dict(name, *kinds):
    lines = [
        f"    {key}: {KEYWORD_TYPES.get((kind, key)) or type_text(field.annotation)}\n"
        for kind in kinds
        for key, field in kind.model_fields.items()
    ]
    return f"\n\nclass {name}(TypedDict, total=False):\n{''.join(lines)}"


def keywords():
    groups = [field.annotation for field in Config.model_fields.values() if isinstance(field.default, Settings)]
    return (
        KEYWORDS_START
        + "".join(typed_dict(type_text(group), group) for group in groups)
        + typed_dict("TrainKeywords", Config, Placement)
        + typed_dict("PrepareKeywords", PrepareOptions)
    )


if __name__ == "__main__":
    KEYWORDS_FILE.write_text(keywords())
    FILE.write_text(page())
