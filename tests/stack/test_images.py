"""Templates from OCI images, which have nothing in them but busybox."""

import base64

import pytest

from skerry import errors
from tests.support.registry import (
    HOST,
    LOGIN,
    PORT,
    busybox_layer,
    layer,
    open_registry,
    push,
    skopeo,
    write_layout,
)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def registry(stack, internet, tmp_path_factory):
    earlier = {each.id for each in stack.client.templates.list()}
    with open_registry(tmp_path_factory.mktemp("registry"), internet):
        yield
    stack.sql("DELETE FROM build_steps")
    for id in {each.id for each in stack.client.templates.list()} - earlier:
        stack.client.templates.delete(id)


@pytest.fixture(scope="module")
def layout(registry, tmp_path_factory):
    lower = {"etc/passwd": b"app:x:1234:99::/:/bin/sh\n", "old": b"", "etc/resolv.conf": "/nowhere"}
    lower["run/app/note"] = b"from /run\n"
    return write_layout(
        tmp_path_factory.mktemp("layout"),
        [busybox_layer(), layer(lower), layer({".wh.old": b"", ".hidden": b"from the image\n"})],
        Env=["PATH=/bin", "COLOUR=green"],
        User="app",
        WorkingDir="/work",
        Entrypoint=[""],
        Cmd=["sh"],
    )


@pytest.fixture(scope="module")
def reference(layout):
    return push(layout, "team/tiny:v1")


async def test_an_image_is_pulled_with_a_login_that_it_does_not_keep(stack, reference, find_in_vm):
    templates = stack.client.templates
    with pytest.raises(errors.FailedPreconditionError, match=r"line 1.*authentication required"):
        templates.build("tiny", dockerfile=f"FROM {reference}")
    dockerfile = f"""
        FROM {reference}
        ENV SHADE=dark-$COLOUR
        RUN id -u >/tmp/index.html; ! wget -qO- http://site.test/
        CMD httpd -f -p 8000 -h /tmp
        HEALTHCHECK CMD wget -qO- 127.0.0.1:8000
    """
    templates.build("tiny", dockerfile=dockerfile, registry_login=LOGIN)
    with stack.client.create(template="tiny", allow="site.test") as sandbox:
        line = "pwd; echo $SHADE; cat /.hidden; wget -qO- 127.0.0.1:8000 site.test; ls /old /var"
        assert sandbox.run(line).stdout.splitlines() == [
            *("/work", "dark-green", "from the image", "1234", "hello from site.test")
        ]
        assert sandbox.run("cat /run/app/note").stdout == "from /run\n"
        assert "tmpfs /run " in sandbox.run("cat /proc/mounts").stdout
        assert sandbox.run("cat $SSL_CERT_FILE").stdout.count("BEGIN CERTIFICATE") > 50
        for text in (LOGIN[1], base64.b64encode(":".join(LOGIN).encode()).decode()):
            assert await find_in_vm(sandbox.id, text) == set()


def test_a_secret_serves_as_the_login_and_another_platform_is_refused(stack, registry, tmp_path):
    reference = push(write_layout(tmp_path, [layer({"a": b""})], "arm64"), "foreign")
    header = f"Authorization: Basic {LOGIN[0]}:{{}}"
    stack.client.secrets.set("registry", LOGIN[1], hosts=f"{HOST}:{PORT}", header=header)
    with pytest.raises(errors.FailedPreconditionError, match="the image is for 'linux/arm64'"):
        stack.client.templates.build("foreign", image=reference, secrets="registry")
    stack.client.secrets.delete("registry")


def test_one_line_runs_a_command_on_files_in_an_archive_from_docker_save(stack, layout, tmp_path):
    skopeo("copy", f"oci:{layout}", f"docker-archive:{tmp_path}/saved.tar:tiny:v1")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/note").write_text("copied\n")
    line = ("run", "--image", f"{tmp_path}/saved.tar", "--copy", f"{tmp_path}/app:/app", "--")
    first, second = (stack.skerry(*line, "cat", "/app/note", "/.hidden") for _ in range(2))
    assert first.stdout == second.stdout == b"copied\nfrom the image\n", first.stderr
    assert b"Unpacking" in first.stderr
    assert b"Unpacking" not in second.stderr


def test_an_oci_layout_with_zstd_layers_and_roots_of_its_own(stack, registry, tmp_path):
    files = {"etc/passwd": b"app:x:1234:99::/:/bin/sh\n", "etc/ssl/cert.pem": b"its own\n"}
    layout = write_layout(
        tmp_path / "gzip",
        [busybox_layer(), layer(files | {"run": "/nowhere"})],
        Env=["COLOUR=green"],
        User="app",
        WorkingDir="/work",
        Cmd=["sh"],
    )
    skopeo("copy", "--dest-compress-format", "zstd", f"oci:{layout}", f"oci:{tmp_path}/zstd:v1")
    template = stack.client.templates.build("from-layout", image=f"oci:{tmp_path}/zstd:v1")
    assert (template.user, template.cwd, template.start) == ("app", "/work", "")
    with stack.client.create(template="from-layout") as sandbox:
        assert sandbox.run("id -g; echo $COLOUR").stdout == "99\ngreen\n"
        roots = sandbox.run("cat $SSL_CERT_FILE").stdout
        assert (roots[:8], roots.count("BEGIN CERTIFICATE")) == ("its own\n", 1)


def test_no_cache_repeats_every_step_but_the_one_that_all_images_share(stack, registry):
    def build(**options):
        log, dockerfile = [], "FROM scratch\nWORKDIR /work"
        made = stack.client.templates.build(
            "bare", dockerfile=dockerfile, on_log=log.append, **options
        )
        return made.id, "".join(log).count("cached")

    (first, _), (second, cached) = build(), build(no_cache=True)
    assert (second != first, cached) == (True, 1)
    assert build() == (second, 2)


def test_a_file_that_is_no_image_is_refused(stack, registry, tmp_path):
    (tmp_path / "image.tar").write_bytes(layer({"a": b""}))
    with pytest.raises(errors.FailedPreconditionError, match="neither an OCI layout nor"):
        stack.client.templates.build("no-image", image=tmp_path / "image.tar")
