"""A container engine inside a sandbox."""

import pytest

from tests.support.internet import ELSEWHERE

BUSYBOX = "/.skerry/usr/bin/busybox"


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
