"""Writes config.md from the settings themselves."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from yoloformer.config import Config, Placement, flag_of
from yoloformer.data.manifest import PrepareOptions
from yoloformer.recipes import NAMED, load_config, settings_of

FILE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Settings

Each is a flag, and a run's settings are also keys of a recipe or a sweep. `none` unsets one that may be unset.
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


if __name__ == "__main__":
    FILE.write_text(page())
