"""The first API key, and the files by which clients on this machine find it."""

import json
import os

from skerry import config
from skerry_common import files
from skerry_common.layout import Layout
from skerry_common.settings import reachable
from skerry_store import keys


def client_url(listen: str) -> str:
    return f"http://{reachable(listen)}"


def publish(layout: Layout, url: str) -> str:
    """Gives root and the account that called sudo a private copy each, and returns the key."""
    own = config.client_file(layout.home, 0)
    key = (config.read_toml(own).get("api_key") if own.exists() else None) or keys.generate()
    files.make_folder(own.parent, 0o755)
    # Those who had a copy before keep one, with today's address.
    holders = {path.stem for path in own.parent.glob("*.toml")} | {os.environ.get("SUDO_UID", "")}
    content = f"url = {json.dumps(url)}\napi_key = {json.dumps(key)}\n".encode()
    for uid in sorted({0, *(int(holder) for holder in holders if holder.isdecimal())}):
        path = config.client_file(layout.home, uid)
        files.write_atomically(path, content, owner=uid, durable=uid == 0)
    return str(key)
