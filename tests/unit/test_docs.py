"""The reference pages stay true to the code."""

import re

import pytest
import typer.main

from skerry import cli, limits
from skerry._services import METHODS
from skerry_common.settings import Settings
from skerry_gateway import limits as gateway_limits
from skerry_guest.agent.table import MAX_RUNNING
from tests.support.manual import PAGES, ROOT


def first_cells(page):
    return set(re.findall(r"^\| `(\w+)", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def test_every_setting_and_command_is_described():
    assert set(Settings.model_fields) <= first_cells("settings.md")
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    described = set(re.findall(r"(?:^|, )`([\w-]+)", "\n".join(rows), re.MULTILINE))
    assert set(typer.main.get_command(cli.app).commands) <= described


def test_every_method_is_listed():
    table = (ROOT / "docs/api.md").read_text().partition("## Access tokens")[0]
    assert set(METHODS) <= set(re.findall(r"`(\w+)`", table))


def test_the_table_of_limits_has_every_limit_and_no_other_number():
    table = (ROOT / "docs/api.md").read_text().partition("## Limits")[2]
    values = {value for name, value in vars(limits).items() if name.isupper()} - {"base"}
    # Each string also costs 9 bytes: its NUL and its pointer.
    assert set(map(int, re.findall(r"(?<!UTF-)\b\d+\b", table))) == {*values, MAX_RUNNING, 9}


def test_the_gateways_limits_are_the_ones_in_its_table():
    section = (ROOT / "docs/security.md").read_text().partition("## Limits")[2]
    cells = " ".join(re.findall(r"^\|[^|]*\|([^|]*)", section, re.MULTILINE))
    values = {value for name, value in vars(gateway_limits).items() if name.isupper()}
    assert set(map(int, re.findall(r"\d+", cells))) == values


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
