"""A container engine inside a sandbox."""

import pytest

from skerry_services.api.builds.images import _DOCKER_HUB
from tests.support.internet import ELSEWHERE, SHARED
from tests.support.manual import Reader, example
from tests.support.registry import busybox_layer, publish, write_layout

BUSYBOX = "/.skerry/usr/bin/busybox"
ENGINES_DEFAULT = f"registry-1.{_DOCKER_HUB}"


@pytest.fixture
def public_busybox(internet, tmp_path, monkeypatch):
    """The sealed world's site answers where the engine looks for an image with a short name."""
    layout = write_layout(tmp_path / "layout", [busybox_layer()], Env=["PATH=/bin"])
    served = publish(layout, tmp_path / "served", "library/busybox")
    monkeypatch.setitem(internet.names, ENGINES_DEFAULT, SHARED)
    monkeypatch.setitem(internet.site.folders, ENGINES_DEFAULT, served)


@pytest.mark.long
def test_a_container_runs_and_obeys_the_sandboxs_policy(stack, debian, internet):
    with stack.client.create(allow="api.test") as box:
        box.files.upload(debian / "unpacked/usr", "/usr")
        box.run("ln -s iptables-nft /usr/sbin/iptables")
        engine = box.start("exec dockerd 2>&1")
        log = b""
        for piece in engine.output():
            if b"API listen on" in (log := log + piece.data):
                break
        assert engine.exit is None, log.decode()
        inside = (
            "echo pid $$; /busybox wget -qO- http://api.test/; /busybox wget -qO- http://other.test/;"
            f"/busybox wget -qO- http://{ELSEWHERE}/"
        )
        with internet.never_contacting(ELSEWHERE):
            result = box.run(
                f"tar -cC $(dirname {BUSYBOX}) busybox | docker import - tiny >&2 &&"
                f"docker run --rm tiny /busybox sh -c '{inside}'"
            )
    assert result.stdout == "pid 1\nhello from api.test\n", result.stderr
    assert result.stderr.count("403") == 2, result.stderr


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_manuals_template_pulls_and_runs_an_image(stack, debian, public_busybox, tmp_path):
    try:
        _, ran = Reader(tmp_path, stack.env).types(example("browser.md", "docker run"))
    finally:
        stack.forget_builds()
    assert ran == "hello\n"
