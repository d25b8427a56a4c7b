import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock, Mock

from hypothesis import given
from hypothesis import strategies as st

from skerry.mcp import limits
from skerry.mcp.clipping import Clip, spell
from skerry.mcp.server import Server
from skerry.mcp.tools import Tools

PAGE = Path(__file__).parents[2] / "docs/mcp.md"


@given(st.lists(st.text("abc", max_size=30)))
def test_a_clip_is_the_whole_or_its_two_ends(pieces):
    clip, whole = Clip(20), "".join(pieces)
    for piece in pieces:
        clip.add(piece.encode())
    clipped = f"{whole[:10]}\n[{len(whole) - 20} bytes left out]\n{whole[-10:]}"
    assert clip.text == (whole if len(whole) <= 20 else clipped)


def test_a_part_of_a_text_ends_at_a_whole_character():
    cut = "a€".encode()[:-1]
    assert spell(cut, is_last=False) == ("a", "utf-8", 1)
    assert spell(cut, is_last=True) == ("YeKC", "base64", 3)


async def test_a_rollback_rewinds_volumes_only_when_told_to():
    session, sandbox = Mock(), AsyncMock()
    session.sandbox.return_value = sandbox
    session.checkpoint.return_value = saved = Mock(sandbox="sbx-1")
    for given_too in ({}, {"rewind_volumes": True}):
        await Server(session).call_tool("rollback", {"checkpoint": "chk-1", **given_too})
        sandbox.rollback.assert_awaited_with(saved, rewind_volumes=bool(given_too))


def test_the_page_has_every_tool_and_limit():
    tools, _, table = PAGE.read_text().partition("## Limits")
    names = {name for name in vars(Tools) if not name.startswith("_")}
    assert set(re.findall(r"^\| `(\w+)`", tools, re.MULTILINE)) == names
    values = {value for name, value in vars(limits).items() if name.isupper()}
    assert set(map(int, re.findall(r"\d+", table))) == values


def test_the_cli_starts_without_the_library():
    check = "import sys, skerry.cli; assert not {'mcp', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
