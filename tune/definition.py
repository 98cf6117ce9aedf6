"""A sweep's YAML file, and the arms that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from yoloformer import recipes
from yoloformer.config import Config, Count
from yoloformer.recipes import Recipe, Values
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location

NAMED = {path.stem: path for path in sorted((Path(__file__).parent / "sweeps").glob("*.yaml"))}
MAX_ARMS = 1000


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class Span(Strict):
    """One of: evenly between two numbers, evenly on a log scale, or from a list."""

    range: tuple[float, float] | None = None
    log: tuple[Annotated[float, Field(gt=0)], float] | None = None
    choice: Annotated[list[Any], Field(min_length=1)] | None = None

    @property
    def extremes(self) -> list[Any]:
        return list(self.range or self.log or self.choice or [])

    @model_validator(mode="after")
    def _is_one_span(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1 or (not self.choice and self.extremes[0] >= self.extremes[1]):
            raise ValueError("give one of `range: [low, high]`, `log: [low, high]` or `choice: [...]`")
        return self


class Definition(Strict):
    recipe: str = recipes.DEFAULT
    settings: Values = {}
    seeds: Count = 3
    arms: dict[str, Values | None] = {}
    grid: dict[str, list[Any] | dict[str, Values | None]] = {}
    baseline: str | None = None
    published_conditions: str = ""
    search: dict[str, Span] = {}
    trials: Annotated[int, Field(ge=1, le=MAX_ARMS)] = 20

    @model_validator(mode="after")
    def _is_an_ablation_or_a_search(self) -> Self:
        if bool(self.search) == bool(self.arms or self.grid):
            raise ValueError("give `arms` or `grid` for an ablation, or else `search`")
        return self


@dataclass(frozen=True)
class Design:
    """A definition under the user's flags. It reads no file, so any node can turn settings into a config."""

    name: str
    definition: Definition
    recipe: Recipe
    """With the definition's `settings` among its own."""
    overrides: Values
    inherited: Mapping[str, Values] = field(default_factory=dict)
    """The settings that each `init` model hands on."""

    @classmethod
    def read(cls, sweep: str | Values, recipe: str | None, overrides: Values) -> "Design":
        """`sweep` is a name, a YAML file, or what such a file holds."""
        if isinstance(sweep, dict):
            name = "sweep"
            definition = _validated(sweep, "The sweep")
            own_recipe: str | Location = definition.recipe
        else:
            file = Location.of(NAMED.get(sweep, sweep))
            if not file.is_file():
                raise UserError(f"{file} is neither a file nor one of the sweeps {', '.join(NAMED)}.")
            name = Path(file.name).stem
            definition = _validated(recipes.read_yaml(file), str(file))
            beside = file.parent / definition.recipe
            own_recipe = beside if definition.recipe not in recipes.NAMED and beside.is_file() else definition.recipe
        named, own = Recipe.read(recipe or own_recipe)
        return cls(
            name, definition, Recipe(named, recipes.layered(own, recipes.dotted(definition.settings))), overrides
        )

    def config(self, settings: Values) -> Config:
        values = self.recipe.values(
            recipes.dotted(settings), self.overrides, inherited_from=lambda init: self.inherited.get(init, {})
        )
        return recipes.validated(Config, values, origin=f" (in the sweep {self.name})")

    def inits(self) -> set[str]:
        """Every model that some trial may start from."""
        choices = [{"init": init} for init in self.space["init"].extremes] if "init" in self.space else []
        inits = (self.recipe.values(arm, self.overrides).get("init") for arm in (*self.arms().values(), *choices))
        return {init for init in inits if init and isinstance(init, str)}

    @property
    def space(self) -> dict[str, Span]:
        """What a search varies. A flag fixes its setting."""
        spans = {name.replace("-", "_"): span for name, span in self.definition.search.items()}
        return {name: span for name, span in spans.items() if name not in self.overrides}

    def arms(self) -> dict[str, Values]:
        """The settings of each arm, by name: every named arm at every point of the grid."""
        definition = self.definition
        factors = [list(definition.arms.items())] if definition.arms else []
        factors += [_levels(setting, levels) for setting, levels in definition.grid.items()]
        arms: dict[str, Values] = {}
        for levels in product(*factors):
            name = ", ".join(level for level, _ in levels)
            if name in arms or len(arms) == MAX_ARMS:
                cause = f"has the arm {name!r} twice" if name in arms else f"is over the limit of {MAX_ARMS} arms"
                raise UserError(f"The sweep {self.name} {cause}. Shorten its grid.")
            arms[name] = recipes.layered(*(recipes.dotted(settings or {}) for _, settings in levels))
        if any("seed" in settings for settings in (*arms.values(), self.space)):
            raise UserError(f"The sweep {self.name} varies `seed`, which all arms must share. Use `seeds: N`.")
        return arms


def _validated(document: Values, origin: str) -> Definition:
    try:
        return Definition.model_validate(document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = "".join(f"{part}: " for part in error["loc"][:2])
        raise UserError(f"{origin}: {where}{error['msg'].removeprefix('Value error, ')}.") from None


def _levels(setting: str, levels: list[Any] | dict[str, Values | None]) -> list[tuple[str, Values | None]]:
    if isinstance(levels, dict):
        return list(levels.items())
    return [(level if isinstance(level, str) else f"{setting}={level}", {setting: level}) for level in levels]
