"""The node's reading of what a guest sends."""

import asyncio
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import printable
from skerry_dataplane.processes import parse_event
from skerry_guest.protocol import Connection, Frame, ProtocolError


async def receive(data):
    reader = asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    return await Connection(reader, None, max_header_bytes=1 << 16).receive()


def framed(header, payload=b""):
    return struct.pack(">II", len(header), len(payload)) + header + payload


async def test_a_frame_is_a_header_and_raw_bytes():
    assert await receive(framed(b'{"a": 1}', b"\0\xff")) == Frame({"a": 1}, b"\0\xff")


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">II", 2**32 - 1, 0),
        struct.pack(">II", 2, 2**32 - 1),
        framed(b"[]"),
        framed(b"\xff"),
        framed(b"[" * 60_000),
        framed(b'{"n": ' + b"9" * 50_000 + b"}"),
    ],
    ids=["huge header", "huge payload", "not an object", "not text", "deep", "long number"],
)
async def test_a_bad_frame_is_refused_before_it_is_stored(data):
    with pytest.raises(ProtocolError):
        await receive(data)


async def test_half_a_frame_is_a_broken_connection():
    with pytest.raises(ConnectionError):
        await receive(framed(b"{}", b"payload")[:-1])


values = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none())
headers = st.fixed_dictionaries(
    {"event": st.sampled_from(["start", "stdout", "stderr", "exit"]) | values},
    optional=dict.fromkeys(("offset", "pid", "code", "signal", "timed_out"), values),
)


@given(headers, st.binary(), st.integers(0, 100))
def test_any_header_is_an_event_that_moves_forward_or_a_protocol_error(header, payload, offset):
    try:
        event = parse_event(Frame(header, payload), "prc-" + "a" * 20, offset)
    except ProtocolError:
        return
    assert event.offset >= offset
    assert event.WhichOneof("event") == header["event"]


@given(st.text(st.characters() | st.sampled_from("\x1b\n\r\x9b\u202e\ud800")))
def test_a_guests_words_become_one_harmless_line(text):
    line = printable(text, 20)
    assert line.isprintable()
    assert len(line.encode()) <= 80
