"""Reads the server's name out of a TLS ClientHello. Anything ambiguous is an error."""

from skerry_common import hostnames

MAX_BYTES = 32 << 10

_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _HOST_NAME = 0, 0


class MalformedHelloError(ValueError):
    pass


def begins_like_tls(data: bytes) -> bool:
    return data[:2] in (b"\x16", b"\x16\x03")


def server_name(data: bytes) -> str | None:
    """Returns nothing while more bytes are needed, and "" for a hello that names no server."""
    message = _first_message(data)
    if message is None:
        if len(data) >= MAX_BYTES:
            raise MalformedHelloError
        return None
    hello = _Reader(message)
    hello.take(2 + 32)  # Its version and random.
    for length_bytes in (1, 2, 1):  # Its session, ciphers and compression.
        hello.vector(length_bytes)
    extensions = hello.last_vector(2) if hello else hello
    names = []
    while extensions:
        kind, content = extensions.number(2), extensions.vector(2)
        if kind == _SERVER_NAME:
            names.append(_only_name(content.last_vector(2)))
    if len(names) > 1:
        raise MalformedHelloError
    return names[0] if names else ""


def _first_message(data: bytes) -> bytes | None:
    """A hello may be cut into any number of records."""
    message, position = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        header = data[position : position + 5]
        if len(header) < 5:
            return None
        length = int.from_bytes(header[3:])
        if header[:2] != bytes((_HANDSHAKE, 3)) or not length:
            raise MalformedHelloError
        position += 5 + length
        if position > len(data):
            return None
        message += data[position - length : position]
    if message[0] != _CLIENT_HELLO or len(message) != 4 + int.from_bytes(message[1:4]):
        raise MalformedHelloError
    return bytes(message[4:])


def _only_name(names: "_Reader") -> str:
    if names.number(1) != _HOST_NAME:
        raise MalformedHelloError
    text = names.last_vector(2).rest.decode("ascii", "replace")
    # Some clients put an address here, which RFC 6066 forbids.
    if hostnames.as_address(text):
        return ""
    name = hostnames.canonical(text) if text.isascii() else None
    if name is None:
        raise MalformedHelloError
    return name


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    @property
    def rest(self) -> bytes:
        return self._data[self._position :]

    def take(self, count: int) -> bytes:
        self._position += count
        if self._position > len(self._data):
            raise MalformedHelloError
        return self._data[self._position - count : self._position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def vector(self, length_bytes: int) -> "_Reader":
        return _Reader(self.take(self.number(length_bytes)))

    def last_vector(self, length_bytes: int) -> "_Reader":
        vector = self.vector(length_bytes)
        if self:
            raise MalformedHelloError
        return vector
