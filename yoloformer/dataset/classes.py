"""Deciding a dataset's classes from the names that its sources use."""

import csv
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from yoloformer.formats.listing import comparable
from yoloformer.formats.record import tidy
from yoloformer.support.errors import UserError, first_few, nearest

VOC_CLASSES = [
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
]
VOC_NAME_OF_COCO_CLASS = {
    "airplane": "aeroplane",
    "motorcycle": "motorbike",
    "couch": "sofa",
    "dining table": "diningtable",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}


KeyOf = Callable[[str], str]


def class_key(name: str, apart: Collection[str] = ()) -> str:
    """Equal for all spellings of one class."""
    return tidy(name) if tidy(name) in apart else comparable(tidy(name))


def match_classes(names: Iterable[str], classes: list[str]) -> list[int]:
    """The index in `classes` of each name, under either its VOC or its COCO name; -1 if it has none."""
    index = {class_key(name): position for position, name in enumerate(classes)}
    for coco_name, voc_name in VOC_NAME_OF_COCO_CLASS.items():
        if coco_name in index or voc_name in index:
            index.setdefault(coco_name, index.get(voc_name, -1))
            index.setdefault(voc_name, index[coco_name])
    exact = {name: position for position, name in enumerate(classes)}  # `A` and `a` may be two classes
    return [exact.get(tidy(name), index.get(class_key(name), -1)) for name in names]


@dataclass(frozen=True)
class ClassPlan:
    classes: list[str]
    label_of: dict[str, int]
    """The index of every spelling that is kept."""
    respelled: frozenset[str]
    """The spellings that differ from their class's commonest in case or spacing alone."""
    unlabelled: dict[str, list[str]]
    """For each source, the classes that it does not label."""


def plan_classes(
    names_by_source: dict[str, Counter[str]], choice: str | None, rename: dict[str, str], apart: Collection[str] = ()
) -> ClassPlan:
    """`names_by_source` counts each source's boxes by spelling, in the order that its classes should have.

    Spellings that differ only in case are one class, unless they are among `apart`.
    """
    key_of = partial(class_key, apart=apart)
    boxes: Counter[str] = Counter()
    for source, names in names_by_source.items():
        if any(count and not tidy(name) for name, count in names.items()):
            raise UserError(f"{source} has boxes of a class without a name. Name it in the annotations.")
        boxes.update(names)
    spelling = _commonest_spellings(boxes, key_of)
    chosen = _chosen_names(choice)
    final = _final_keys(spelling, rename, chosen, key_of)
    shown = {key_of(name): tidy(name) for name in (*VOC_CLASSES, *spelling.values(), *rename.values())}
    available = list(dict.fromkeys(final.values()))
    if choice == "voc":
        keys = VOC_CLASSES
        shown |= {name: name for name in VOC_CLASSES}
        if not set(keys) & set(available):
            raise UserError(
                f"--classes voc leaves no box: the sources have {first_few(shown[key] for key in available)}."
            )
    elif chosen:
        keys = list(dict.fromkeys(final.get(key_of(name), key_of(name)) for name in chosen))
        _require_known("--classes", [name for name in chosen if key_of(name) not in final], available, shown, key_of)
    else:
        keys = available
    if not keys:
        raise UserError("The sources hold no boxes and name no classes, so there is nothing to learn or to score.")

    labelled = {source: {final[key_of(name)] for name in names} for source, names in names_by_source.items()}
    # A source with no class at all is a folder of backgrounds.
    unlabelled = {source: [shown[key] for key in keys if own and key not in own] for source, own in labelled.items()}
    if choice is None and any(unlabelled.values()):
        raise UserError(_disagreement({s: [shown[key] for key in keys if key in own] for s, own in labelled.items()}))
    index = {key: position for position, key in enumerate(keys)}
    return ClassPlan(
        classes=[shown[key] for key in keys],
        label_of={name: index[final[key_of(name)]] for name in boxes if final[key_of(name)] in index},
        respelled=frozenset(name for name in boxes if name != spelling[key_of(name)]),
        unlabelled=unlabelled,
    )


def _commonest_spellings(boxes: Counter[str], key_of: KeyOf) -> dict[str, str]:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, count in boxes.items():
        spellings[key_of(name)][tidy(name)] += count
    return {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}


def class_list(names: Iterable[str]) -> str:
    """As `--classes` takes it. A name with a comma is quoted, and so is one that would read as a choice of its own."""

    def quoted(name: str) -> str:
        is_plain = name not in ("all", "voc") and not set(name) & set(',"')
        return name if is_plain else '"' + name.replace('"', '""') + '"'

    return ",".join(quoted(tidy(name)) for name in names)


def _chosen_names(choice: str | None) -> list[str]:
    if choice is None or choice == "all":
        return []
    names = VOC_CLASSES if choice == "voc" else [name for name in next(csv.reader([choice]), []) if name.strip()]
    if not names:
        raise UserError("--classes is empty. Give voc, all, or a list such as cat,dog.")
    return names


def _final_keys(spelling: dict[str, str], rename: dict[str, str], chosen: list[str], key_of: KeyOf) -> dict[str, str]:
    """Each class's key after --rename, and after COCO's names have given way to VOC's where those are in use."""
    _require_known("--rename", list(rename), list(spelling), spelling, key_of)
    renamed = {key_of(old): key_of(new) for old, new in rename.items()}
    in_use = {renamed.get(key, key) for key in spelling} | set(map(key_of, chosen))
    # One of VOC's own names may be missing from a small set, so any of them brings in all six.
    beside_voc = not in_use.isdisjoint(VOC_NAME_OF_COCO_CLASS.values())
    aliases = VOC_NAME_OF_COCO_CLASS if beside_voc else {}
    return {key: renamed.get(key) or aliases.get(key, key) for key in spelling}


def _require_known(flag: str, names: list[str], known: list[str], shown: dict[str, str], key_of: KeyOf) -> None:
    for name in names:
        if key_of(name) not in known:
            choices = nearest(name, (shown.get(key, key) for key in known))
            raise UserError(f"{flag}: no source has the class {name.strip()!r}. The nearest are {choices}.")


def _disagreement(by_source: dict[str, list[str]]) -> str:
    labelling = [names for names in by_source.values() if names]
    common = [name for name in labelling[0] if all(name in names for names in labelling)]
    return "\n".join(
        [
            "The sources label different classes. Objects that a source leaves unlabelled would be learned as "
            "background.",
            *(f"  {source}: {first_few(names)}" for source, names in by_source.items()),
            "Choose one of:",
            *(
                [f"  --classes {shlex.quote(class_list(common))}   the classes that all of them label"]
                if common
                else []
            ),
            "  --classes voc   VOC's twenty",
            "  --classes all   every class, accepting that",
            "  --rename OLD=NEW   where two names mean one class",
        ]
    )
