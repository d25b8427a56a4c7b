"""Makes an OCI image the root of a build's sandbox. skopeo and umoci run in there, and only there.

The root is emptied first, in a step of its own that every image shares.
"""

import base64
import json
import re
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from skerry.errors import InvalidArgumentError, printable, quoted
from skerry.limits import MAX_COMMAND_BYTES, MAX_PATH_LENGTH, MAX_USER_LENGTH
from skerry.v1.template_pb2 import RegistryLogin
from skerry_common.validation import check_env, check_strings, check_text
from skerry_services.api.builds.limits import MAX_IMAGE_CONFIG_MIB
from skerry_services.api.builds.uploading import Reader
from skerry_services.api.builds.workshop import StepFailedError, Workshop
from skerry_store.templates import Config

_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]{1,5})?"
_REFERENCE = re.compile(
    rf"(?:(?=[^/]*[.:]|localhost/)(?P<host>{_HOST})/)?(?P<path>[a-z0-9][a-z0-9._/-]*)"
    r"(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_DOCKER_HUB = "docker.io"

_CLEAR = """
clear_root() {
    for entry in /* /.[!.]* /..?*; do
        case $entry in
        /.skerry | /.skerry-work | /dev | /lost+found | /proc | /run | /sys) ;;
        *) rm -rf "$entry" ;;
        esac
    done
}
"""
_EMPTY = f"""{_CLEAR}
tar -c -C / etc/resolv.conf etc/hosts etc/ssl/certs/ca-certificates.crt \\
    usr/local/share/ca-certificates >/run/kept.tar
clear_root
tar -x -C / -f /run/kept.tar
rm /run/kept.tar
mkdir -m 1777 /tmp
"""
# The login stays in memory, which the reboot then discards. umoci cannot read zstd layers.
_COPY = """
mkdir -p /.skerry-work && cd /.skerry-work
source=$1
if [ "$source" = archive ]; then
    cat >archive
    case $(head -c 2 archive | xxd -p) in 1f8b) packing=-z ;; *) packing= ;; esac
    names=$(tar -t $packing -f archive 2>&1 | grep -xE '(\\./)?(manifest.json|oci-layout)') || {
        echo 'it is neither an OCI layout nor an archive from `docker save`' >&2
        exit 1
    }
    case $names in *manifest.json*) source=docker ;; *) source=oci ;; esac
    source=$source-archive:archive${2:+:$2}
    echo '{}' >/run/login.json
else
    cat >/run/login.json
fi
HOME=/run GODEBUG=netdns=go /.skerry/bin/load skopeo --insecure-policy --tmpdir . copy \\
    --authfile /run/login.json --retry-times 2 --remove-signatures \\
    --dest-compress-format gzip --dest-compress-level 1 "$source" oci:layout:image >&2
rm -f archive /run/login.json
"""
_SWAP = f"""{_CLEAR}
cd /.skerry-work
/.skerry/bin/load umoci raw unpack --image layout:image root >&2
bundle=/etc/ssl/certs/ca-certificates.crt
cp /etc/resolv.conf /etc/hosts $bundle .
clear_root
# The image's /run goes on the disk, from which each boot fills the one in memory.
umount -l /run
rm -rf /run
if [ -L root/run ] || [ ! -d root/run ]; then mkdir /run; fi
for entry in root/* root/.[!.]* root/..?*; do
    if [ -e "$entry" ] || [ -L "$entry" ]; then
        [ -e "/${{entry#root/}}" ] || mv "$entry" /
    fi
done
mkdir -p /etc
[ -e /tmp ] || mkdir -m 1777 /tmp
rm -rf /etc/resolv.conf /etc/hosts
mv resolv.conf hosts /etc
# With no roots but the gateway's, TLS would fail wherever that does not terminate it.
if [ ! -s $bundle ] && [ ! -s /etc/ssl/cert.pem ] && [ ! -s /etc/pki/tls/certs/ca-bundle.crt ]; then
    mkdir -p /etc/ssl/certs && rm -rf $bundle && mv ca-certificates.crt $bundle || :
fi
cd / && rm -rf /.skerry-work
sync
"""


class _Descriptor(BaseModel):
    digest: str = Field(pattern="^sha256:[0-9a-f]{64}$")


class _Index(BaseModel):
    manifests: list[_Descriptor] = Field(min_length=1)


class _Manifest(BaseModel):
    config: _Descriptor


class _Settings(BaseModel):
    Env: list[str] | None = None
    User: str | None = None
    WorkingDir: str | None = None
    Entrypoint: list[str] | None = None


class _Image(BaseModel):
    architecture: str = ""
    os: str = ""
    config: _Settings | None = None


def qualified(reference: str) -> str:
    """With its registry, as Docker would read it."""
    check_text("image", reference, 512)
    if not (match := _REFERENCE.fullmatch(reference.strip().removeprefix("docker://"))):
        raise InvalidArgumentError(
            f"{quoted(reference)} cannot name an image; give [REGISTRY/]name[:TAG], with the name "
            "in lower case"
        )
    host, path = match["host"] or _DOCKER_HUB, match["path"]
    if host == _DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return f"{host}/{path}{match['digest'] or match['tag'] or ':latest'}"


async def empty(workshop: Workshop) -> None:
    async def work() -> None:
        await workshop.script(_EMPTY)

    workshop.log.note("Emptying the root")
    await workshop.step([_EMPTY], work, is_shared=True)


async def pull(workshop: Workshop, reference: str, login: RegistryLogin) -> Config:
    host, spec = reference.partition("/")[0], workshop.spec
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    logins = {"auths": {host: {"auth": auth}} if login.username else {}}

    async def work() -> dict[str, Any]:
        sandbox = await workshop.sandbox()
        # A registry sends its clients on to other hosts, for tokens and for layers.
        await sandbox.set_policy([host, "GET,HEAD *", *spec.allow], spec.deny)
        try:
            await workshop.script(_COPY, f"docker://{reference}", stdin=json.dumps(logins).encode())
        except StepFailedError as error:
            raise StepFailedError(_explained(str(error), reference)) from None
        await sandbox.set_policy(spec.allow, spec.deny)
        return await _install(workshop)

    await empty(workshop)
    workshop.log.note(f"Pulling {reference}")
    return Config(source=reference, **await workshop.step([_SWAP, reference], work))


async def load(workshop: Workshop, archive: Reader, name: str) -> Config:
    async def work() -> dict[str, Any]:
        stream = archive.read(0, archive.upload.size_bytes)
        await workshop.script(_COPY, "archive", name, stdin=stream)
        return await _install(workshop)

    await empty(workshop)
    workshop.log.note("Unpacking the image")
    found = await workshop.step([_SWAP, archive.upload.sha256, name], work)
    return Config(source=f"upload {archive.upload.sha256}", **found)


async def _install(workshop: Workshop) -> dict[str, Any]:
    async def read(path: str) -> bytes:
        path = f"/.skerry-work/layout/{path.replace('sha256:', 'blobs/sha256/')}"
        return await workshop.script('cat "$1"', path, max_answer_bytes=MAX_IMAGE_CONFIG_MIB << 20)

    try:
        index = _Index.model_validate_json(await read("index.json"))
        manifest = _Manifest.model_validate_json(await read(index.manifests[0].digest))
        found = settings_of(await read(manifest.config.digest))
    except ValidationError:
        raise StepFailedError("the image's manifest or configuration is malformed") from None
    await workshop.script(_SWAP)
    await workshop.script('mkdir -p "$1"', found["cwd"] or "/")
    await (await workshop.sandbox()).reboot()
    return found


def _explained(complaint: str, reference: str) -> str:
    cause = re.sub(r'^time=.* msg="(.*)"$', r"\1", complaint).replace('\\"', '"')
    is_refusal = re.search("authentication|unauthorized|denied|password", cause)
    remedy = "; check its name, and give a login if it is private" if is_refusal else ""
    return f"cannot pull {reference} ({printable(cause)}){remedy}"


def unless_blank(argv: list[str]) -> list[str]:
    """`[""]` is Docker's way to say that there is none."""
    return [] if argv == [""] else argv


def settings_of(text: bytes) -> dict[str, Any]:
    """From an image's configuration, which is anybody's, to fields of `Config`."""
    image = _Image.model_validate_json(text)
    if (platform := f"{image.os or 'linux'}/{image.architecture or 'amd64'}") != "linux/amd64":
        raise StepFailedError(f"the image is for {quoted(platform)}; use one for linux/amd64")
    settings = image.config or _Settings()
    env = dict(item.partition("=")[::2] for item in settings.Env or () if "=" in item)
    user, entrypoint = settings.User or "", unless_blank(settings.Entrypoint or [])
    cwd = f"/{settings.WorkingDir.lstrip('/')}" if settings.WorkingDir else ""
    check_env(env)
    check_text("the image's user", user, MAX_USER_LENGTH)
    check_text("the image's working folder", cwd, MAX_PATH_LENGTH)
    check_strings("the image's entry point", entrypoint, MAX_COMMAND_BYTES)
    return {"env": env, "user": user, "cwd": cwd, "entrypoint": entrypoint}
