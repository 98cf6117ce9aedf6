"""The manual, against the product."""

import importlib
import re
import shlex

import pytest
from files import write
from servers import ROOT

from docs import write_config
from tune.definition import Design
from yoloformer.__main__ import COMMANDS, Parser
from yoloformer.recipes import load_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_and_the_typed_keywords_are_current():
    assert write_config.FILE.read_text() == write_config.page()
    assert write_config.KEYWORDS_FILE.read_text() == write_config.keywords()


def test_every_link_leads_to_a_file():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for line in re.findall(r"^(?:.* -m )?yoloformer ([a-z]+ [^`\n]*--.*)", page.read_text(), re.M)
    ],
)
def test_every_command_has_only_flags_that_exist(line):
    name, *arguments = shlex.split(line, comments=True)
    importlib.import_module(COMMANDS[name][0]).add_arguments(parser := Parser(allow_abbrev=False))
    assert parser.parse_known_args(arguments)[1] == []


def test_the_yaml_examples_load(tmp_path):
    (recipe,), (ablation, search) = (
        [
            str(write(tmp_path / f"{page}{n}.yaml", text))
            for n, text in enumerate(re.findall(r"```yaml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S))
        ]
        for page in ("training", "sweeps")
    )
    assert load_config(recipe).model.size == "small" and len(Design.read(search, None, {}).space) == 3
    design = Design.read(ablation, None, {})
    assert design.definition.baseline in design.arms()
