"""Named configs, and the merging of one with the user's flags."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from yoloformer.config import AugmentConfig, Config, Settings, flag_of, flatten, unflatten
from yoloformer.errors import ConflictingSettings, UserError, nearest
from yoloformer.storage import Location

NAMED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
DEFAULT = "finetune"

SettingsT = TypeVar("SettingsT", bound=Settings)


def load_config(recipe: str | Location = DEFAULT, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of a named recipe or a YAML file, under `overrides`, whose keys are dotted field names."""
    values = layered(recipe_values(recipe), dict(overrides or {}))
    return validated(Config, values, origin="" if str(recipe) in NAMED else f" (with the recipe {recipe})")


def settings_of(kind: type[Settings], prefix: str = "") -> dict[str, FieldInfo]:
    """Every field that holds a value, under its dotted name."""
    found: dict[str, FieldInfo] = {}
    for name, field in kind.model_fields.items():
        is_section = isinstance(field.default, Settings)
        found |= settings_of(type(field.default), f"{prefix}{name}.") if is_section else {prefix + name: field}
    return found


def validated(kind: type[SettingsT], values: Mapping[str, Any], origin: str = "") -> SettingsT:
    """Builds settings from dotted names, and words a mistake in terms of flags."""
    known = settings_of(kind)
    for name in values:
        if name not in known:
            raise UserError(f"There is no setting {name!r}{origin}. The nearest are {nearest(name, known)}.")
    try:
        return kind.model_validate(unflatten(values))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if error["type"] == "value_error":
            is_one_setting = ".".join(map(str, error["loc"])) in known
            raise (UserError if is_one_setting else ConflictingSettings)(f"{error['ctx']['error']}{origin}.") from None
        section, *within = map(str, error["loc"])  # it goes on into a setting's tuple or union
        flag = flag_of(section if section in known else f"{section}.{within[0]}")
        raise UserError(f"{flag} cannot be {error['input']!r}{origin}. {error['msg']}.") from None


def dotted(nested: dict[str, Any]) -> dict[str, Any]:
    """Settings may be nested or dotted, and spelled with dashes or underscores."""
    return {name.replace("-", "_"): value for name, value in flatten(nested).items()}


def read_yaml(file: Location) -> dict[str, Any]:
    try:
        document = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise UserError(f"{file} must hold lines of the form `name: value`.")
    return document


def recipe_values(recipe: str | Location) -> dict[str, Any]:
    file = Location.of(NAMED.get(str(recipe), recipe))
    if not file.is_file():
        raise UserError(f"--recipe {recipe} is neither a file nor one of {', '.join(NAMED)}.")
    values = dotted(read_yaml(file))
    base = values.pop("recipe", None)
    if base is None:
        return values
    if str(base) not in NAMED:
        raise UserError(f"{file}: `recipe: {base}` must name one of {', '.join(NAMED)}.")
    return layered(recipe_values(base), values)


def _divides(part: object, whole: object) -> bool:
    """True of anything but two counts, which validation is left to judge."""
    if not (str(part).isdecimal() and str(whole).isdecimal()):
        return True
    return math.gcd(int(str(part)), int(str(whole))) == int(str(part))


def layered(*layers: dict[str, Any]) -> dict[str, Any]:
    """Each layer over those before it, less their settings that it makes meaningless."""
    values: dict[str, Any] = {}
    for top in layers:
        if top.get("epochs") or top.get("minutes"):
            values |= {"epochs": None, "minutes": None}
        if "augment.policy" in top and not AugmentConfig.model_construct(policy=top["augment.policy"]).allows_mosaics:
            values["augment.mosaic"] = None
        if not _divides(values.get("norm_batch"), top.get("batch_size")):
            values["norm_batch"] = None
        values |= top
    return values
