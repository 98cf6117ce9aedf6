"""The settings that a run takes over from its `--init` model. Reading them needs no PyTorch."""

from yoloformer.config import Config, ModelConfig, flatten
from yoloformer.model.files import DARKNET_MODEL, is_darknet
from yoloformer.model.metadata import read_spec
from yoloformer.recipes import DEFAULT, Values, load_config
from yoloformer.support.errors import UserError
from yoloformer.support.storage import Location
from yoloformer.training.run import Run


def config_for(run: Run, recipe: str | None, flags: Values) -> Config:
    """From the lowest layer up: the named recipe, the `--init` model's architecture, a recipe file, and the flags.

    A run that has begun keeps the architecture that it began with, whatever has become of the `--init` file.
    """

    def inherited_from(init: str) -> Values:
        if not run.has_begun:
            return inherited_settings(init, recipe_is_named=recipe is not None)
        saved = run.config()
        return _settings(saved.model, saved.regularizer.shake_shake)

    return load_config(recipe or DEFAULT, flags, inherited_from)


def inherited_settings(init: str, recipe_is_named: bool) -> Values:
    """Darknet's file is also how a YOLO-Former is started, so there a recipe that was asked for keeps its blocks."""
    model = Location.of(init)
    if not model.exists():
        raise UserError(f"--init {model} does not exist.")
    if not is_darknet(model):
        spec = read_spec(model)
        return _settings(spec.model, spec.shake_shake)
    settings = _settings(DARKNET_MODEL, shake_shake=False)
    if recipe_is_named:
        return {name: settings[name] for name in ("model.size", "model.backbone", "model.anchors", "model.decoding")}
    return settings


def _settings(model: ModelConfig, shake_shake: bool) -> Values:
    """Shake-shake counts, since it halves two branches of a gate in prediction too."""
    return flatten(model.model_dump(exclude={"backbone_weights"}), "model.") | {"regularizer.shake_shake": shake_shake}
