"""A token is read however it travelled, and is never repeated in an error."""

import textwrap
from dataclasses import replace

import pytest

from skerry.errors import InvalidArgumentError
from skerry_common import renewal, tls
from skerry_common.settings import Settings
from skerry_services.credential.authority import Authority
from skerry_stack import authority

TOKEN = replace(
    Authority.new().mint(tls.JOIN, "jtk-a"), controller=["a.test:1"], credential=["c.test:9"]
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_reads_as_the_plain_one(tmp_path, encoding):
    folded = "\r\n ".join(textwrap.wrap(TOKEN.line, 70)) + "\r\n"
    (tmp_path / "token").write_bytes(folded.encode(encoding))
    assert authority.read_token(str(tmp_path / "token")) == authority.read_token(folded) == TOKEN


def test_a_damaged_one_is_named_and_not_shown():
    line, swapped = TOKEN.line, "B" if TOKEN.line[700] == "A" else "A"
    for damaged in (line[:-3], line[:700], line[8:], f"{line[:700]}{swapped}{line[701:]}"):
        with pytest.raises(InvalidArgumentError, match="not a whole token") as error:
            authority.read_token(damaged)
        assert line[100:120] not in str(error.value)


def test_settings_win_over_its_addresses():
    def addresses(**settings):
        addressed = renewal.addressed(TOKEN, Settings(**settings))
        return [*addressed.controller, *addressed.credential]

    assert addresses() == ["a.test:1", "c.test:9"]
    assert addresses(controller_address="b.test:5") == ["b.test:5", "b.test:7"]
    assert addresses(credential_address="[::1]:2,[::2]:2") == ["a.test:1", "[::1]:2", "[::2]:2"]


def test_only_a_control_service_looks_for_the_credential_service_beside_it():
    settings = Settings(controller_listen="0.0.0.0:5")
    for name, expected in ((tls.token_name(tls.API), ["127.0.0.1:7"]), (tls.JOIN, [])):
        assert renewal.addressed(Authority.new().mint(name), settings).credential == expected


@pytest.mark.parametrize("listed", ["a.test:1,b.test:1", "127.0.0.1:1,[::1]:1"])
def test_a_list_that_grpc_cannot_dial_is_refused(listed):
    with pytest.raises(ValueError, match="a list of IP:PORT"):
        Settings(controller_address=listed)
