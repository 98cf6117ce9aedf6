"""`yoloformer.prepare`."""

from collections.abc import Sequence
from typing import Any, Unpack

from pipelines.building import build
from yoloformer.api.calls import Engine, Place, each_of, public_call
from yoloformer.api.keywords import PrepareKeywords
from yoloformer.dataset.build import existing_dataset, is_from_prepare
from yoloformer.dataset.classes import class_list
from yoloformer.dataset.manifest import PrepareOptions
from yoloformer.dataset.reader import Dataset
from yoloformer.dataset.survey import survey
from yoloformer.recipes import validated
from yoloformer.support.errors import UserError
from yoloformer.support.outputs import require_writable
from yoloformer.support.storage import Location
from yoloformer.support.terminal import say, short


@public_call
def prepare(
    *sources: Place | Sequence[Place],
    out: Place,
    train_only: Place | Sequence[Place] = (),
    replace: bool = False,
    engine: Engine = "auto",
    **settings: Unpack[PrepareKeywords],
) -> Dataset:
    """Merges folders of labelled images into one dataset. It does nothing if `out` already holds that.

    `train_only` sources are all training data. `classes` is a list of names, "voc" or "all", and `rename` maps old
    names to new ones. `replace` replaces another dataset at `out`.
    """
    places = [Location.of(source) for source in each_of(sources)]
    train_only_places = [Location.of(source) for source in each_of([train_only])]
    if not places and not train_only_places:
        raise UserError("Give at least one SOURCE: a folder of labelled images, or an annotation file.")
    values: dict[str, Any] = dict(settings)
    if isinstance(values.get("classes"), list | tuple):
        values["classes"] = class_list(map(str, values["classes"]))
    options = validated(PrepareOptions, values)
    folder = Location.of(out)
    require_writable(folder, "prepare", lambda: is_from_prepare(folder))

    surveyed = survey(places, train_only_places, options)
    if manifest := existing_dataset(surveyed, folder, replace):
        dataset = Dataset(folder, manifest)
        dataset.check_shards()
        say(f"{short(folder)} is already prepared from these sources.")
        return dataset
    return Dataset(folder, build(surveyed, folder, engine))
