"""Which sandbox and port a request is for. E2B says so in the host's name, or in two headers."""

import re
from typing import NamedTuple

from aiohttp import web

from skerry.errors import InvalidArgumentError, quoted
from skerry.ports import MAX_PORT

ENVD_PORT = 49983
# The code interpreter's server, and the part of it that some SDKs call without their token.
INTERPRETER_PORT = 49999
CONTEXTS_PORT = 49998
TOKEN_HEADER = "X-Access-Token"
ID_HEADER = "E2b-Sandbox-Id"
PORT_HEADER = "E2b-Sandbox-Port"

_HOST = re.compile(r"([0-9]{1,5})-(sbx-[a-z0-9]+)(?:[.:].*)?")


class Target(NamedTuple):
    # Empty if the request does not say.
    sandbox: str
    port: int


def target_of(request: web.Request) -> Target:
    headers = request.headers
    if match := _HOST.fullmatch(headers.get("Host", "").lower()):
        port, sandbox = match.groups()
    else:
        port, sandbox = headers.get(PORT_HEADER, str(ENVD_PORT)), headers.get(ID_HEADER, "")
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) <= MAX_PORT):
        raise InvalidArgumentError(f"the port cannot be {quoted(port)}; give 1 to {MAX_PORT}")
    if not (sandbox.isascii() and sandbox.isprintable()):
        raise InvalidArgumentError(f"{ID_HEADER} is not a sandbox's id")
    return Target(sandbox, int(port))
