"""What a link looks like: its origin, and the names under which its token travels."""

import re
from dataclasses import dataclass
from typing import Self

from skerry.errors import InvalidArgumentError, quoted
from skerry_common.settings import Settings, split_address

TOKEN_PREFIX = "skp_"
TOKEN_PARAMETER = "skerry_token"
TOKEN_HEADER = b"skerry-preview-token"
COOKIE = "skerry_preview"

_LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_URL = re.compile(rf"(https?)://(?:\*\.)?((?:{_LABEL}\.)*{_LABEL})(?::([0-9]{{1,5}}))?/?")
_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Origins:
    """Every link is a host directly under `domain`."""

    scheme: str
    domain: str
    port: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        # Browsers and curl take every name under localhost for this machine, with no DNS.
        _, port = split_address(settings.preview_address)
        return cls.parse(settings.preview_url or f"{settings.scheme}://localhost:{port}")

    @classmethod
    def parse(cls, url: str) -> Self:
        match = _URL.fullmatch(url.strip().lower())
        port = int(match[3] or _USUAL_PORTS[match[1]]) if match else 0
        if not match or not 0 < port < 65536 or match[2].rpartition(".")[2].isdigit():
            raise InvalidArgumentError(
                f"preview_url cannot be {quoted(url)}; give a scheme and a domain with wildcard "
                "DNS, such as https://*.preview.example.com"
            )
        return cls(match[1], match[2], port)

    @property
    def cookie(self) -> str:
        """With the prefix, which needs TLS, a browser lets no other host set it."""
        return f"__Host-{COOKIE}" if self.scheme == "https" else COOKIE

    def host(self, id: str) -> str:
        return f"{id}.{self.domain}"

    def origin(self, id: str) -> str:
        port = "" if self.port == _USUAL_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{self.host(id)}{port}"
