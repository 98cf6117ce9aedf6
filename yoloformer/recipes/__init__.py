"""Named configs, and the merging of one with the user's flags."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from yoloformer.config import AugmentConfig, Config, Settings, flag_of, flatten, unflatten
from yoloformer.support.errors import ConflictingSettings, UserError, nearest, without_credentials
from yoloformer.support.storage import Location

NAMED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
DEFAULT = "finetune"
BEST = "best.yaml"

Values = dict[str, Any]
SettingsT = TypeVar("SettingsT", bound=Settings)


class Recipe(NamedTuple):
    """Dotted settings in two layers, between which the architecture of an `--init` model goes."""

    named: Values
    """Those of one of our recipes."""
    own: Values
    """Those that the user's file adds."""

    @classmethod
    def read(cls, recipe: str | Location) -> "Recipe":
        """`recipe` is a name, a YAML file, or the folder of a report or a sweep, whose best recipe it takes."""
        if str(recipe) in NAMED:
            return cls(dotted(read_yaml(Location.of(NAMED[str(recipe)]))), {})
        place = Location.of(recipe)
        file = next((file for file in (place, place / BEST, place / "report" / BEST) if file.is_file()), None)
        if file is None:
            raise UserError(f"--recipe {place} is neither a file nor one of {', '.join(NAMED)}.")
        own = dotted(read_yaml(file))
        base = own.pop("recipe", None)
        if base is None:
            return cls({}, own)
        if str(base) not in NAMED:
            raise UserError(f"{file}: `recipe: {base}` must name one of {', '.join(NAMED)}.")
        return cls(cls.read(base).named, own)

    def values(self, *overrides: Values, inherited_from: Callable[[str], Values] | None = None) -> Values:
        """All layers as one. `inherited_from` gives the settings of the model that `init` names."""
        given = layered(self.own, *overrides)
        init = given.get("init")
        inherited = inherited_from(init) if inherited_from and init and isinstance(init, str) else {}
        return layered(self.named, _fitting(inherited, given), self.own, *overrides)


def load_config(
    recipe: str | Location = DEFAULT,
    overrides: Mapping[str, Any] | None = None,
    inherited_from: Callable[[str], Values] | None = None,
) -> Config:
    """The config of a recipe under `overrides`, whose keys are dotted field names."""
    values = Recipe.read(recipe).values(dict(overrides or {}), inherited_from=inherited_from)
    origin = "" if str(recipe) in NAMED else f" (with the recipe {without_credentials(str(recipe))})"
    return validated(Config, values, origin)


def _fitting(inherited: Values, given: Values) -> Values:
    """An earlier model's settings, made to agree with those that replace some of them."""
    fitting = dict(inherited)
    if "model.attention" in given and given["model.attention"] != inherited.get("model.attention"):
        fitting.pop("regularizer.shake_shake", None)
    if inherited.get("model.decoding") == "darknet" and given.get("model.decoding", "darknet") == "darknet":
        fitting["loss.assigner"] = "best_anchor"  # the other one needs a centre that may leave its cell
    return fitting


def settings_of(kind: type[Settings], prefix: str = "") -> dict[str, FieldInfo]:
    """Every field that holds a value, under its dotted name."""
    found: dict[str, FieldInfo] = {}
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Settings):
            found |= settings_of(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field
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
            message = f"{error['ctx']['error']}{origin}."
            is_one_setting = ".".join(map(str, error["loc"])) in known
            raise (UserError(message) if is_one_setting else ConflictingSettings(message)) from None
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
