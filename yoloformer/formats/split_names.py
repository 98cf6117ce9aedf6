"""Telling from a path which split it is in."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@cache
def split_in_name(name: str) -> Split | None:
    """The split that one file's or folder's name speaks of, by its last such word: `instances_val2017.json`."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def split_named_in(path: str) -> Split | None:
    """For a path that is only written down, whose neighbours are unknown."""
    return next(filter(None, map(split_in_name, reversed(path.split("/")))), None)


class FolderSplits:
    """Which of a source's folders are splits. Classes have folders too, and may be named `train` or `test tube`.

    A folder is a split if another split lies beside it. Without that, it is one only outside any other split, and if
    its name is just a split's, or it has no neighbours that are named otherwise.
    """

    def __init__(self, files: Iterable[str]) -> None:
        self._children: dict[str, set[Split | None]] = defaultdict(set)
        self._splits: dict[str, Split | None] = {"": None}
        for folder in {file.rpartition("/")[0] for file in files}:
            while folder:
                folder, _, name = folder.rpartition("/")
                self._children[folder].add(split_in_name(name))

    def of_file(self, path: str) -> Split | None:
        return self.of_folder(path.rpartition("/")[0])

    def of_folder(self, folder: str) -> Split | None:
        if folder not in self._splits:
            parent, _, name = folder.rpartition("/")
            outer = self.of_folder(parent)
            named = split_in_name(name)
            neighbours = self._children[parent] - {named}
            is_plain = re.sub(r"images|labels|annotations|set|data|[^a-z]", "", name.lower()) in SPLIT_WORDS
            is_split = any(neighbours) or (outer is None and (is_plain or not neighbours))
            self._splits[folder] = named if named and is_split else outer
        return self._splits[folder]
