import itertools
import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry_gateway import hello
from skerry_gateway.hello import MalformedHelloError


def server_name(data):
    return hello.Hello().server_name(data)


def real_hello(name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def vector(size, *parts):
    return len(b"".join(parts)).to_bytes(size) + b"".join(parts)


def record(*parts):
    return b"\x16\x03\x01" + vector(2, *parts)


def message(*extensions):
    start = b"\x03\x03" + bytes(32) + vector(1) + vector(2, b"\x13\x01") + vector(1, b"\0")
    return b"\x01" + vector(3, start, vector(2, *extensions))


def naming(*names):
    return b"\0\0" + vector(2, vector(2, *(b"\0" + vector(2, name) for name in names)))


MESSAGE = message(b"\0\x15" + vector(2, bytes(40)), naming(b"API.test."))


@pytest.mark.parametrize(("sent", "read"), [("Api.Test", "api.test"), (None, "")])
def test_openssls_hello_is_read_and_no_part_of_it_is_taken_for_the_whole(sent, read):
    data = real_hello(sent)
    assert server_name(data) == server_name(data + b"\x14early") == read
    assert {server_name(data[:end]) for end in range(len(data))} == {None}


@given(st.sets(st.integers(1, len(MESSAGE) - 1)))
def test_a_hello_reads_the_same_however_it_is_cut_into_records(cuts):
    edges = [0, *sorted(cuts), len(MESSAGE)]
    records = [record(MESSAGE[start:end]) for start, end in itertools.pairwise(edges)]
    assert server_name(b"".join(records)) == "api.test"
    assert server_name(b"".join(records[:-1])) is None
    data, one = b"".join(records), hello.Hello()
    readings = [one.server_name(data[: end + 1]) for end in range(len(data))]
    assert readings == [None] * (len(data) - 1) + ["api.test"]


@given(st.dictionaries(st.integers(0, len(MESSAGE) + 4), st.integers(0, 255), max_size=4))
def test_a_damaged_hello_is_refused_or_gives_a_name_that_is_in_it(damage):
    data = bytes(damage.get(position, byte) for position, byte in enumerate(record(MESSAGE)))
    with suppress(MalformedHelloError):
        assert (server_name(data) or "").encode() in data.lower()


@pytest.mark.parametrize(
    "data",
    [
        record(message(naming(b"api.test"), naming(b"other.test"))),
        record(message(naming(b"api.test", b"other.test"))),
        record(message(naming(b"api.test\0.other.test"))),
        record(message(naming("bücher.test".encode()))),
        record(message(naming(b""))),
        record(message(naming(b"api.test")), message(naming(b"other.test"))),
        record(MESSAGE[:9]) + b"\x17\x03\x03\0\x01x",
        record() * 3,
        (record(b"\x01\xff\xff\xff") + record(bytes(9000)) * 9)[: hello.MAX_BYTES],
    ],
    ids=range(9),
)
def test_an_ambiguous_or_endless_hello_is_refused(data):
    with pytest.raises(MalformedHelloError):
        server_name(data)
