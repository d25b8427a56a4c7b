"""The operator's certificate is read however it was saved."""

import ssl

import pytest

from skerry.errors import InvalidArgumentError
from skerry_common import public_tls
from skerry_common.settings import Settings
from tests.support.internet import Authority

AUTHORITY = Authority("Tests")
LEAF, KEY = AUTHORITY.sign("*.sandboxes.test")


def read(folder, chain, key=None, listen="127.0.0.1:443"):
    settings = {"e2b_tls_listen": listen}
    for name, content in (("e2b_tls_certificate", chain), ("e2b_tls_key", key)):
        if content is not None:
            settings[name] = folder / name
            settings[name].write_bytes(content)
    return public_tls.Files.of_e2b(Settings(**settings)).read_as_one()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_every_form_reads_as_the_plain_one(tmp_path, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    plain = read(tmp_path, (LEAF + AUTHORITY.pem).encode(), KEY.encode())
    assert read(tmp_path, saved(LEAF + AUTHORITY.pem), saved(KEY)) == plain
    assert read(tmp_path, saved(f"A comment\n{KEY}{LEAF}{AUTHORITY.pem}")) == plain
    (tmp_path / "both").write_bytes(plain)
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tmp_path / "both")


@pytest.mark.parametrize(
    ("chain", "key", "listen", "cause"),
    [
        (LEAF, None, "127.0.0.1:443", "holds no private key"),
        (LEAF, AUTHORITY.sign("other.test")[1], "127.0.0.1:443", "is not that of the first"),
        (KEY, KEY, "127.0.0.1:443", "holds no certificates"),
        (LEAF, KEY, None, "set both"),
        (None, None, "127.0.0.1:443", "set both"),
    ],
    ids=["no key", "another key", "no certificate", "no address", "no files"],
)
def test_a_mistake_is_named(tmp_path, chain, key, listen, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        read(tmp_path, chain and chain.encode(), key and key.encode(), listen)


def test_a_pair_that_is_half_replaced_is_not_served(tmp_path):
    files = public_tls.Files("tls", tmp_path / "certificate", tmp_path / "key")
    files.certificate.write_text(LEAF)
    files.key.write_text(KEY)
    current, (leaf, key) = files.watch(), AUTHORITY.sign("other.test")
    assert files.name_for("127.0.0.1") == "api.sandboxes.test"
    files.certificate.write_text(leaf)
    assert (current().certificate, current().key) == (LEAF, KEY)
    files.key.write_text(key)
    assert (current().certificate, current().key) == (leaf, key)
