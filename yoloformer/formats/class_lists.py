"""A table of category ids and their names, from whichever file of a dataset holds it."""

from msgspec import Struct

from yoloformer.formats.coco import Category, decode_json, id_key
from yoloformer.formats.listing import suffix_of
from yoloformer.formats.yolo import names_in_list, names_in_yaml, read_settings
from yoloformer.support.storage import Location


class Categories(Struct):
    categories: list[Category]


def read_categories(file: Location, first: int = 0) -> dict[str, str]:
    """From a COCO JSON, a data.yaml or a list of names. The last two count from `first`."""
    suffix = suffix_of(file.name)
    if suffix == ".json":
        document = decode_json(file.read_bytes(), Categories, file, "a COCO annotation file")
        return {id_key(category.id): str(category.name) for category in document.categories}
    if suffix in (".yaml", ".yml"):
        names = names_in_yaml(read_settings(file).get("names"), file)
    else:
        names = names_in_list(file)
    return {str(first + index): name for index, name in names.items()}
