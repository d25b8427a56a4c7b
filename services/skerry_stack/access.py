"""The first API key, and the files by which clients on this machine find it."""

import json
import os

from skerry import config
from skerry._pem import read_certificates
from skerry_common import files, public_tls
from skerry_common.settings import Settings, reachable, split_address
from skerry_store import keys
from skerry_store.database import Database


def client_url(settings: Settings, listen: str) -> str:
    """Under TLS, its host is one that the certificate names."""
    host, port = split_address(reachable(listen))
    if public := public_tls.Files.of(settings):
        host = public.name_for(host)
    return f"{settings.scheme}://{f'[{host}]' if ':' in host else host}:{port}"


async def register(database: Database, settings: Settings, url: str) -> None:
    """A key that was revoked stays so. Root gets a new one, which its other holders do not."""
    if not await keys.register(database, publish(settings, url)) and not settings.cluster_secrets:
        for path in config.client_file(settings.layout.home, 0).parent.glob("*.toml"):
            path.unlink()
        await keys.register(database, publish(settings, url))


def publish(settings: Settings, url: str) -> str:
    """Gives root and the account that called sudo a private copy each, and returns the key."""
    layout = settings.layout
    own = config.client_file(layout.home, 0)
    if settings.cluster_secrets:
        key = keys.read_first(settings.cluster_secrets)
    else:
        key = (config.read_toml(own).get("api_key") if own.exists() else None) or keys.generate()
    files.make_folder(own.parent, 0o755)
    # Those who had a copy before keep one, with today's address.
    holders = {path.stem for path in own.parent.glob("*.toml")} | {os.environ.get("SUDO_UID", "")}
    values = {"url": url, "api_key": key}
    if settings.ca_file:
        roots = own.with_name("authority.pem")
        files.write_atomically(roots, read_certificates(settings.ca_file, "ca_file"), mode=0o644)
        values["ca_file"] = str(roots)
    content = "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()).encode()
    for uid in sorted({0, *(int(holder) for holder in holders if holder.isdecimal())}):
        path = config.client_file(layout.home, uid)
        files.write_atomically(path, content, owner=uid, durable=uid == 0)
    return str(key)
