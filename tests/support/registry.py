"""Debian's image registry in the sealed world, with TLS and a login, and tiny images for it."""

import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
from contextlib import contextmanager

from tests.support import assets
from tests.support.internet import SHARED
from tests.support.waiting import eventually

HOST, PORT = "registry.test", 5000
LOGIN = ("builder", "a-password-for-the-registry")
_BCRYPT = "$2b$04$abcdefghijklmnopqrstuu4IFfXw3CnxJnJ5GUMKgcV5U24M464pO"


def debians(program):
    """The command for a program of Debian's that is not installed on this machine."""
    root = assets.registry_root()
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    return [loader, "--inhibit-cache", "--library-path", libraries, root / "usr/bin" / program]


def skopeo(*arguments):
    subprocess.run([*debians("skopeo"), "--insecure-policy", *arguments], check=True)


def layer(files):
    """A value is a file's bytes, or a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def busybox_layer():
    busybox = assets.registry_root() / "usr/bin/busybox"
    links = {
        f"bin/{name}": "busybox" for name in ("sh", "cat", "echo", "ls", "id", "wget", "httpd")
    }
    return layer({"bin/busybox": busybox.read_bytes(), **links})


def write_layout(folder, layers, architecture="amd64", **config):
    """An OCI layout with one image."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(data)
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    digests = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
    image = {"architecture": architecture, "os": "linux", "config": config}
    manifest = {
        "schemaVersion": 2,
        "config": blob(
            "config.v1+json", image | {"rootfs": {"type": "layers", "diff_ids": digests}}
        ),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1)) for each in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def publish(layout, folder, name):
    """Lays the image out in a folder as a registry that needs no login would serve it."""
    repository = folder / "v2" / name
    for part in ("blobs", "manifests"):
        (repository / part).mkdir(parents=True)
        for blob in layout.glob("blobs/sha256/*"):
            (repository / part / f"sha256:{blob.name}").symlink_to(blob)
    (manifest,) = json.loads((layout / "index.json").read_text())["manifests"]
    (repository / "manifests/latest").symlink_to(manifest["digest"])
    (folder / "v2/index.html").touch()
    return folder


def push(layout, name):
    """Returns the image's reference."""
    options = ("--dest-tls-verify=false", "--dest-creds", ":".join(LOGIN))
    skopeo("copy", *options, f"oci:{layout}", f"docker://{SHARED}:{PORT}/{name}")
    return f"{HOST}:{PORT}/{name}"


@contextmanager
def open_registry(folder, internet):
    for name, text in zip(("cert", "key"), internet.authority.sign(HOST), strict=True):
        (folder / name).write_text(text)
    (folder / "logins").write_text(f"{LOGIN[0]}:{_BCRYPT}\n")
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": f"{folder}/images"}},
        "auth": {"htpasswd": {"realm": "sealed", "path": f"{folder}/logins"}},
        "http": {
            "addr": f"{SHARED}:{PORT}",
            "tls": {"certificate": f"{folder}/cert", "key": f"{folder}/key"},
        },
    }
    (folder / "config.yml").write_text(json.dumps(config))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((SHARED, PORT)) == 0

    with (folder / "log").open("w") as log, internet.namespace.entered():
        command = [*debians("docker-registry"), "serve", folder / "config.yml"]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        eventually(is_listening)
        yield
    finally:
        server.kill()
        server.wait()
