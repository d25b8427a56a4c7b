"""Reads the server's name out of a TLS ClientHello. Anything ambiguous is an error."""

from skerry_common import hostnames

MAX_BYTES = 32 << 10

_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _HOST_NAME = 0, 0


class MalformedHelloError(ValueError):
    pass


def begins_like_tls(data: bytes) -> bool:
    return data[:2] in (b"\x16", b"\x16\x03")


class Hello:
    """It may be cut into any number of records, and each of those is read only once."""

    def __init__(self) -> None:
        self._message = bytearray()
        self._position = 0

    def server_name(self, data: bytes) -> str | None:
        """`data` is all that has come so far.

        Returns nothing while more bytes are needed, and "" for a hello that names no server.
        """
        message = self._message
        while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
            if not self._take_record(data):
                if len(data) >= MAX_BYTES:
                    raise MalformedHelloError
                return None
        if message[0] != _CLIENT_HELLO or len(message) != 4 + int.from_bytes(message[1:4]):
            raise MalformedHelloError
        return _name_in(bytes(message[4:]))

    def _take_record(self, data: bytes) -> bool:
        start = self._position + 5
        header = data[self._position : start]
        if len(header) < 5:
            return False
        end = start + int.from_bytes(header[3:])
        if header[:2] != bytes((_HANDSHAKE, 3)) or end == start:
            raise MalformedHelloError
        if end <= len(data):
            self._message += data[start:end]
            self._position = end
        return end <= len(data)


def _name_in(message: bytes) -> str:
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
