import os

import pytest

from skerry import config
from skerry.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError
from skerry_common import settings


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SKERRY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_file_reads_however_it_was_saved_and_variables_win(
    home, monkeypatch, encoding, newline
):
    lines = ["# é", 'vmm = "QEMU"', 'api_listen = "[::1]:1"', "pool_size_gib = 5", 'proxy = ""']
    (home / "skerry.toml").write_bytes(newline.join(lines).encode(encoding))
    monkeypatch.setenv("SKERRY_POOL_SIZE_GIB", "7")
    read = settings.load()
    assert (read.vmm, read.api_listen, read.pool_size_gib, read.proxy) == (
        "qemu",
        "[::1]:1",
        7,
        None,
    )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('api_listn = "a:1"', "did you mean api_listen"),
        ('home = "/x"', "set SKERRY_HOME"),
        ('api_listen = "7420"', r"api_listen in .* cannot be '7420': it must be HOST:PORT"),
        ("pool_size_gib = 0", "greater than 0"),
        ("vmm = qemu", "line 1"),
    ],
)
def test_a_mistake_is_named(home, text, named):
    (home / "skerry.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=named):
        settings.load()


@pytest.mark.parametrize(
    ("url", "target"),
    [
        ("localhost:1", "localhost:1"),
        ("http://host/", "host:7420"),
        ("HTTPS://host", "host:443"),
        ("grpc://[::1]:2", "[::1]:2"),
    ],
)
def test_a_url_may_be_spelt_in_the_usual_ways(url, target):
    assert config.find(f" {url}\n", "key\n").target == target


@pytest.mark.parametrize("url", ["ftp://host", "http://", "host:port", "http://[::1"])
def test_a_malformed_url_is_named(url):
    with pytest.raises(InvalidArgumentError, match="SKERRY_URL"):
        _ = config.find(url, "key").target


def test_the_local_key_goes_to_the_local_stack_alone(home):
    with pytest.raises(UnavailableError, match="skerry up"):
        config.find()
    path = config.client_file(home, os.geteuid())
    path.parent.mkdir()
    path.write_text('url = "http://127.0.0.1:9"\napi_key = "local"')
    assert (
        config.find()
        == config.find("127.0.0.1:9")
        == config.Connection("http://127.0.0.1:9", "local")
    )
    with pytest.raises(UnauthenticatedError, match="SKERRY_API_KEY"):
        config.find("http://127.0.0.2:9")


def test_a_certificate_is_followed_when_its_link_is_changed(home, monkeypatch):
    """That is how Kubernetes and Certbot renew one."""
    for name in ("old", "new"):
        (home / name).write_text(name)
    (home / "tls.crt").symlink_to("old")
    monkeypatch.setenv("SKERRY_TLS_CERTIFICATE", str(home / "tls.crt"))
    path = settings.load().tls_certificate
    (home / "tls.crt").unlink()
    (home / "tls.crt").symlink_to("new")
    assert path.read_text() == "new"
