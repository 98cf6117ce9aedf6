"""What the public calls return: a command prints one, and a prompt or a notebook shows the same."""

from abc import ABC, abstractmethod
from html import escape

from yoloformer.support.storage import Location
from yoloformer.support.terminal import Block, Table, as_text, cell_text


class Displayable(ABC):
    @abstractmethod
    def summary(self) -> list[Block]: ...

    def __repr__(self) -> str:
        return as_text(self.summary())

    def _repr_html_(self) -> str:
        # The classes keep Jupyter from reading a name such as $x$ as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self.summary()))}</div>'


class Stored(Displayable):
    """A result that is a file or a folder, and stands for its path wherever one is taken."""

    location: Location

    def __fspath__(self) -> str:
        return self.location.uri

    def __str__(self) -> str:
        return str(self.location)


def _as_html(block: Block) -> str:
    if not isinstance(block, Table):
        return f"<p>{escape(block)}</p>"
    rows = [_row("th", block.headings), *(_row("td", row) for row in block.rows)]
    return f"<table>{''.join(rows)}</table>"


def _row(tag: str, cells: list) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell_text(cell))}</{tag}>" for cell in cells) + "</tr>"
