"""Fetches the official Firecracker release, and checks it against a digest that is pinned here."""

import hashlib
import http.client
import io
import tarfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from skerry.errors import FailedPreconditionError, UnavailableError
from skerry_guest.recipe.builder import Builder

_MAX_ARCHIVE_BYTES = 256 << 20


@dataclass(frozen=True)
class Release:
    tag: str
    sha256: str
    site: str = "https://github.com/firecracker-microvm/firecracker/releases/download"

    @property
    def url(self) -> str:
        return f"{self.site}/{self.tag}/firecracker-{self.tag}-x86_64.tgz"


OFFICIAL = Release("v1.15.1", "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a")


def install(builder: Builder, archive: Path | None, release: Release = OFFICIAL) -> Path:
    """Returns a folder with `firecracker` and `jailer`. A local archive must be the same file."""

    def build(folder: Path) -> None:
        builder.progress.step(f"Fetching Firecracker {release.tag}")
        content = _read(archive) if archive else _download(release.url, builder.proxy)
        if (found := hashlib.sha256(content).hexdigest()) != release.sha256:
            raise FailedPreconditionError(
                f"{archive or 'the download'} has SHA-256 {found}, which is not Firecracker "
                f"{release.tag}'s; set firecracker_archive to a true copy of {release.url}",
                "CHECKSUM_MISMATCH",
            )
        suffix = f"{release.tag}-x86_64"
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            members = {Path(member.name).name: member for member in tar}
            for name in ("firecracker", "jailer"):
                program = tar.extractfile(members[f"{name}-{suffix}"])
                assert program is not None
                (folder / name).write_bytes(program.read())
                (folder / name).chmod(0o755)

    return builder.cached("firecracker", (release.sha256,), build)


def _read(archive: Path) -> bytes:
    try:
        with archive.open("rb") as file:
            return file.read(_MAX_ARCHIVE_BYTES)
    except OSError as error:
        raise FailedPreconditionError(
            f"firecracker_archive names {archive}, which cannot be read: {error.strerror}"
        ) from None


def _download(url: str, proxy: str | None) -> bytes:
    # With no setting, urllib honours https_proxy and no_proxy.
    proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None)

    @retry(
        retry=retry_if_exception(_may_pass),
        stop=stop_after_attempt(3),
        wait=wait_exponential(0.5),
        reraise=True,
    )
    def attempt() -> bytes:
        with urllib.request.build_opener(proxies).open(url, timeout=30) as response:
            return bytes(response.read(_MAX_ARCHIVE_BYTES))

    try:
        return attempt()
    except (OSError, http.client.HTTPException) as error:
        raise UnavailableError(
            f"cannot download {url} ({getattr(error, 'reason', error)}); set proxy, or fetch it "
            "elsewhere and set firecracker_archive"
        ) from None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code >= 500
    return isinstance(error, OSError | http.client.HTTPException)
