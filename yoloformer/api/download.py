"""`yoloformer.download`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from yoloformer.api.calls import Place, public_call
from yoloformer.formats.archives import ARCHIVES, install
from yoloformer.support.outputs import require_lasting
from yoloformer.support.results import Stored
from yoloformer.support.storage import Location, cache_root
from yoloformer.support.terminal import Block, short


@dataclass(frozen=True, repr=False)
class Download(Stored):
    location: Location
    archives: list[str]

    def summary(self) -> list[Block]:
        return [f"{short(self.location)} holds {', '.join(self.archives)}."]


@public_call
def download(name: Literal["voc", "coco"], *, out: Place, mirror: str | None = None) -> Download:
    """Fetches and unpacks VOC2007 and VOC2012, or COCO 2017. `mirror` is a web folder with the same archives."""
    folder = Location.of(out)
    require_lasting(folder, "--out")
    downloads = Path(folder.path) / ".downloads" if folder.is_local else cache_root() / "downloads"
    for archive in ARCHIVES[name]:
        install(archive.at_mirror(mirror) if mirror else archive, folder, downloads)
    return Download(folder, [archive.name for archive in ARCHIVES[name]])
