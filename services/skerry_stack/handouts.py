"""Each service runs as a user of its own, so it is given copies of the operator's files."""

import asyncio
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from skerry._pem import read_certificates, read_file
from skerry.errors import SkerryError
from skerry_common import files, public_tls
from skerry_common.settings import Settings
from skerry_services.credential import authority, keyring
from skerry_stack import cluster
from skerry_stack.topology import Role
from skerry_store import keys

_LOOK_SECONDS = 1


@dataclass(frozen=True)
class _Handout:
    role: Role
    name: str
    read: Callable[[], bytes]
    # Those that are to name the copy.
    variables: tuple[str, ...] = ()


class Handouts:
    def __init__(self, settings: Settings, roles: Collection[Role]) -> None:
        """Raises if one of the files is not what its setting asks for."""
        self._settings = settings
        self._handouts = [handout for role in roles for handout in _for(role, settings)]
        self._contents = {handout: handout.read() for handout in self._handouts}

    def variables(self, role: Role) -> dict[str, str]:
        own = (handout for handout in self._handouts if handout.role == role)
        named = {name: str(self._path(handout)) for handout in own for name in handout.variables}
        if self._settings.cluster_secrets:
            named["SKERRY_CLUSTER_SECRETS"] = str(self._settings.layout.state(role.name))
        return named

    def write(self, uid_base: int) -> None:
        for handout, content in self._contents.items():
            files.write_atomically(self._path(handout), content, owner=handout.role.uid(uid_base))

    async def keep_current(self, uid_base: int) -> None:
        complaints: dict[_Handout, str] = {}
        while self._handouts:
            await asyncio.sleep(_LOOK_SECONDS)
            for handout in self._handouts:
                try:
                    if (content := handout.read()) != self._contents[handout]:
                        owner = handout.role.uid(uid_base)
                        files.write_atomically(self._path(handout), content, owner=owner)
                        self._contents[handout] = content
                    complaints.pop(handout, None)
                except (SkerryError, OSError) as error:
                    if complaints.get(handout) != str(error):
                        line = f"skerry: {handout.role.name} keeps its earlier copy: {error}"
                        print(line, file=sys.stderr, flush=True)
                    complaints[handout] = str(error)

    def _path(self, handout: _Handout) -> Path:
        return self._settings.layout.state(handout.role.name) / handout.name


def _for(role: Role, settings: Settings) -> Iterator[_Handout]:
    def roots(variable: str, setting: str, path: Path | str | None) -> Iterator[_Handout]:
        if path:
            read = partial(read_certificates, Path(path), setting)
            yield _Handout(role, f"{variable.lower()}.pem", read, (variable,))

    def pair(found: public_tls.Files | None) -> Iterator[_Handout]:
        if found:
            names = (f"SKERRY_{found.setting.upper()}_{part}" for part in ("CERTIFICATE", "KEY"))
            yield _Handout(role, f"{found.setting}.pem", found.read_as_one, tuple(names))

    if role.name == "gateway":
        yield from roots("SSL_CERT_FILE", "SSL_CERT_FILE", os.environ.get("SSL_CERT_FILE"))
        yield from roots("SKERRY_EGRESS_CA_FILE", "egress_ca_file", settings.egress_ca_file)
    if role.name in ("api", "e2b"):
        yield from pair(public_tls.Files.of(settings))
    if role.name == "e2b":
        yield from pair(public_tls.Files.of_e2b(settings))
        yield from roots("SKERRY_CA_FILE", "ca_file", settings.ca_file)
    for name in cluster.FILES.get(role.name, ()):
        if settings.cluster_secrets:
            yield _Handout(role, name, partial(read_file, settings.cluster_secrets / name))
        elif settings.has_peers and name not in (keyring.SHARED_FILE, keys.FIRST_KEY_FILE):
            yield _Handout(role, name, partial(_read_own, settings, name))


def _read_own(settings: Settings, name: str) -> bytes:
    """A control side with no replicas has an authority of its own, made when first needed."""
    folder = settings.layout.state("authority")
    if not (folder / authority.FILE).exists():
        files.make_folder(folder, 0o700)
        cluster.write_authority(folder)
    return read_file(folder / name)
