"""What `skerry template build` makes of its input before it calls the API."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from skerry._transport import Transport
from skerry.cli import app
from skerry.errors import InvalidArgumentError
from skerry.templates import local_image


@pytest.mark.parametrize("prefix", ["", "oci-archive:"])
def test_a_tilde_that_names_no_account_is_part_of_an_archives_name(prefix, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert local_image(f"{prefix}~/web.tar") == (Path("/home/me/web.tar"), "")
    assert local_image(f"{prefix}~no-such-account.tar") == (Path("~no-such-account.tar"), "")


def test_a_piped_dockerfile_that_is_not_utf8_is_explained(monkeypatch):
    monkeypatch.setattr(Transport, "call", lambda *_: pytest.fail("the API was called"))
    result = CliRunner().invoke(
        app,
        ["template", "build", "web", "--file", "-"],
        input="FROM base\nRUN echo é".encode("latin-1"),
        env={"SKERRY_URL": "127.0.0.1", "SKERRY_API_KEY": "key"},
    )
    assert isinstance(result.exception, InvalidArgumentError)
    assert str(result.exception) == "dockerfile is not valid: it is not UTF-8 text"
