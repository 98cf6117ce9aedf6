"""Filling a page's template, and knowing one of our pages again."""

import base64
from pathlib import Path

import jinja2

from yoloformer.support.storage import Location

PAGE_NAME = "index.html"


def write_page(template: Path, out: Location, command: str, **content: object) -> None:
    loader = jinja2.FileSystemLoader([template.parent, Path(__file__).parent])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    (out / PAGE_NAME).write_bytes(environment.get_template(template.name).render(content, command=command).encode())


def holds_page_of(out: Location, command: str) -> bool:
    mark = f'<meta name="generator" content="yoloformer {command}">'
    return (out / PAGE_NAME).is_file() and mark.encode() in (out / PAGE_NAME).read_bytes()


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
