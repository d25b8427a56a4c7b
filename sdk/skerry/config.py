"""How a client finds its stack: arguments, then variables, then the file that `skerry up` left."""

import codecs
import os
import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from skerry.errors import InvalidArgumentError, UnauthenticatedError, UnavailableError, quoted

DEFAULT_HOME = Path("/var/lib/skerry")
DEFAULT_PORT = 7420
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str = field(repr=False)
    # The authorities to trust in place of the public ones.
    ca_file: str = ""

    def __post_init__(self) -> None:
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise UnauthenticatedError(
                "the API key has characters that no key has; check SKERRY_API_KEY"
            )

    @property
    def uses_tls(self) -> bool:
        return self.url.lower().startswith(("https://", "grpcs://"))

    @property
    def target(self) -> str:
        """`HOST:PORT`, from that or from a URL."""
        try:
            parts = urlsplit(self.url if "://" in self.url else f"http://{self.url}")
            if parts.hostname and parts.scheme in ("http", "https", "grpc", "grpcs"):
                host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
                return f"{host}:{parts.port or (443 if self.uses_tls else DEFAULT_PORT)}"
        except ValueError:
            pass
        raise InvalidArgumentError(
            f"{quoted(self.url)} is not a Skerry URL; set SKERRY_URL like http://{DEFAULT_ADDRESS}"
        )


def is_loopback(address: str) -> bool:
    return re.match(r"(127(\.\d+){3}|localhost|\[::1\])(:|$)", address) is not None


def expanded(path: str | Path) -> Path:
    """`Path.expanduser` would raise for an unknown user. A shell leaves such a tilde as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute(path: str | Path) -> Path:
    """`Path.resolve` would raise for a loop of links."""
    return Path(os.path.realpath(expanded(path)))


def home() -> Path:
    return absolute(os.environ.get("SKERRY_HOME") or DEFAULT_HOME)


def client_file(home: Path, uid: int) -> Path:
    return home / "clients" / f"{uid}.toml"


def find(
    url: str | None = None, api_key: str | None = None, ca_file: str | Path | None = None
) -> Connection:
    found, ca_file = _find(url, api_key), ca_file or os.environ.get("SKERRY_CA_FILE", "").strip()
    return replace(found, ca_file=str(absolute(ca_file))) if ca_file else found


def _find(url: str | None, api_key: str | None) -> Connection:
    url = (url or os.environ.get("SKERRY_URL", "")).strip()
    api_key = (api_key or os.environ.get("SKERRY_API_KEY", "")).strip()
    if url and api_key:
        return Connection(url, api_key)
    local = _local()
    if api_key:
        return replace(local or Connection(f"http://{DEFAULT_ADDRESS}", ""), api_key=api_key)
    # The local key is never sent to an address that it was not made for.
    if local and (not url or Connection(url, "").target == local.target):
        return local
    if url:
        raise UnauthenticatedError(f"there is no API key for {url}; set SKERRY_API_KEY")
    if os.access(home() / "clients", os.F_OK):
        raise UnauthenticatedError(
            'this account has no API key; set SKERRY_API_KEY, or run: eval "$(sudo skerry env)"'
        )
    raise UnavailableError(
        f"Skerry is not running from {home()}; start it with `sudo skerry up --detach`, "
        "or set SKERRY_URL and SKERRY_API_KEY",
        "NOT_RUNNING",
    )


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows writes, without a byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a file as any editor may have saved it: UTF-8 or UTF-16, with any line ends."""
    try:
        text = decode(path.read_bytes())
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"{path} is not valid TOML: {error}") from None


def _local() -> Connection | None:
    path = client_file(home(), os.geteuid()) if hasattr(os, "geteuid") else None
    if path is None or not os.access(path, os.R_OK):
        return None
    values = read_toml(path)
    if not all(isinstance(values.get(key), str) for key in ("url", "api_key")):
        raise InvalidArgumentError(f"{path} lacks its url or api_key; `sudo skerry up` rewrites it")
    return Connection(values["url"], values["api_key"], str(values.get("ca_file", "")))
