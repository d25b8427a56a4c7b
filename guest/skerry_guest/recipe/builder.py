"""What every recipe needs: the cache, running tools, and Debian's archive."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
FILES = Path(__file__).parent / "files"
_PASSWORD = re.compile(r"://[^/@ ]*@")


class BuildError(Exception):
    pass


class Progress(Protocol):
    def step(self, title: str) -> None:
        """A new part of the build begins."""

    def detail(self, line: str) -> None:
        """A tool printed a line."""


@dataclass(frozen=True)
class Builder:
    cache: Path
    progress: Progress
    mirror: str | None = None
    proxy: str | None = None
    before_building: Callable[[], None] = lambda: None

    @property
    def log(self) -> Path:
        return self.cache / "build.log"

    def cached(
        self, kind: str, inputs: Iterable[str | Path], build: Callable[[Path], None]
    ) -> Path:
        """Returns the folder for these inputs, and has `build` fill it if it is not there."""
        digest = hashlib.sha256()
        for item in inputs:
            digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
            digest.update(b"\0")
        folder = self.cache / f"{kind}-{digest.hexdigest()[:16]}"
        if folder.exists():
            return folder
        self.before_building()
        self.cache.mkdir(parents=True, exist_ok=True)
        with (self.cache / f"{kind}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = self.cache / f"{kind}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                # A half-built root holds set-uid programs and device nodes.
                partial.mkdir(mode=0o700)
                try:
                    build(partial)
                    self.run("sync", "--file-system", partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return folder

    def run(
        self,
        *argv: str | Path,
        env: Mapping[str, str] | None = None,
        failure: str = "",
    ) -> list[str]:
        """Runs a tool with its output in the log and the progress, and returns its last lines."""
        tail: deque[str] = deque(maxlen=100)
        with (
            self.log.open("a") as log,
            subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "LC_ALL": "C.UTF-8", **(env or {})},
                umask=0o022,
                errors="replace",
            ) as tool,
        ):
            assert tool.stdout is not None
            os.fchmod(log.fileno(), 0o600)
            try:
                for line in tool.stdout:
                    log.write(line)
                    tail.append(line.strip())
                    self.progress.detail(line.strip())
            except BaseException:
                tool.terminate()
                raise
        if tool.returncode:
            errors = [line for line in tail if line.startswith("E: ")]
            cause = errors[0] if errors else tail[-1] if tail else f"status {tool.returncode}"
            summary = (failure or f"{argv[0]} failed ({{}})").replace(
                "{}", _PASSWORD.sub("://", cause)
            )
            raise BuildError(f"{summary}; the full log is {self.log}")
        return list(tail)

    def bootstrap(
        self,
        root: Path,
        variant: str,
        packages: Sequence[str],
        *options: str,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Installs Debian's packages, with their signatures checked, into a new root."""
        proxies = {"http_proxy": self.proxy, "https_proxy": self.proxy} if self.proxy else {}
        self.run(
            # In a mount namespace of its own, a killed build leaves nothing mounted in the root.
            *("unshare", "--mount", "mmdebstrap", "--verbose", "--mode=root"),
            f"--variant={variant}",
            "--architectures=amd64",
            f"--keyring={KEYRING}",
            f"--include={','.join(packages)}",
            *options,
            SUITE,
            root,
            *([self.mirror] if self.mirror else []),
            env={**proxies, **(env or {})},
            failure="cannot install Debian ({}); check the network, debian_mirror and proxy",
        )

    def pack(self, root: Path, image: Path, size_mib: int, *options: str) -> None:
        """Writes a folder into a new ext4 image, without mounting anything."""
        with image.open("wb") as file:
            file.truncate(size_mib << 20)
        self.run("mkfs.ext4", "-q", "-F", "-b", "4096", "-m", "0", *options, "-d", root, image)
