import base64
import gzip
import itertools
import json
import zlib
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wsproto import ConnectionType, events
from wsproto.connection import Connection

from skerry_common import headers
from skerry_gateway.http.messages import Response
from skerry_gateway.http.scrubbing import scrub
from skerry_gateway.redaction import Redactor, needles, redact
from skerry_gateway.streams import CHUNK_BYTES

VALUE = 'sk/live+"0123456789"?>'
NEEDLES = needles(VALUE, b"Bearer " + VALUE.encode())
SECRET, STARS = VALUE.encode(), b"*" * len(VALUE)

cuts = st.lists(st.integers(0, 200), max_size=12)


def cut(data, positions):
    edges = [0, *sorted(positions), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


async def scrubbed(pieces, status=200, **fields):
    async def body():
        for piece in pieces:
            yield piece

    named = [(name.replace("_", "-").encode(), value) for name, value in fields.items()]
    response = scrub(
        Response(status, named, body(), upstream=print if status == 101 else None), NEEDLES
    )
    return [piece async for piece in response.body]


@given(
    st.sets(st.text("ab é", min_size=2, max_size=5), min_size=1, max_size=3),
    st.text("ab é\n"),
    cuts,
)
def test_exactly_the_bytes_of_a_secret_are_overwritten_however_the_stream_is_cut(values, text, at):
    wanted, data = {value.encode() for value in values}, text.encode()
    covered = {
        start + offset
        for needle in wanted
        for start in range(len(data))
        if data.startswith(needle, start)
        for offset in range(len(needle))
    }
    expected = bytes(ord("*") if n in covered else byte for n, byte in enumerate(data))
    redactor = Redactor(wanted)
    assert b"".join(map(redactor.feed, cut(data, at))) + redactor.flush() == expected
    assert redact(data, wanted) == expected


@given(st.integers(1, len(SECRET) - 1))
def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one(length):
    right, wrong = (Redactor(NEEDLES).feed(b"a " + g) for g in (SECRET[:length], b"x" * length))
    assert right == wrong == b"a "


def test_a_finished_line_is_not_held_back():
    assert Redactor(NEEDLES).feed(b"data: sk\n\n") == b"data: sk\n\n"


@given(
    st.binary(max_size=5),
    st.binary(max_size=5),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
)
def test_a_secret_inside_base64_is_overwritten_but_for_its_edges(before, after, encode):
    encoded = encode(before + SECRET + after)
    assert redact(encoded, NEEDLES).count(b"*") >= len(SECRET) * 4 // 3 - 1


@pytest.mark.parametrize(
    "echo",
    [json.dumps(VALUE)[1:-1], json.dumps(VALUE)[1:-1].replace("/", "\\/"), quote(VALUE, safe="")],
)
def test_so_is_an_escaped_one(echo):
    assert set(redact(echo.encode(), NEEDLES)) == set(b"*")


@pytest.mark.parametrize(
    ("template", "value"),
    [("Basic me:{}", "hunter2"), ("Basic {}", "me:hunter2"), ("Basic {}", "bWU6aHVudGVyMg==")],
)
def test_a_basic_login_is_encoded_once_and_its_password_is_a_secret_too(template, value):
    _, sent = headers.fill(f"Authorization: {template}", value)
    assert sent == b"Basic bWU6aHVudGVyMg=="
    assert redact(b"me, hunter2", needles(value, sent)) == b"me, *******"


@pytest.mark.parametrize("echo", [rb"a+b/c\u003d", rb"a\u002Bb/c=", b"a%2bb%2fc%3d"])
def test_so_are_the_escapes_of_other_libraries(echo):
    assert set(redact(echo, needles("a+b/c=", b"a+b/c="))) == set(b"*")


def raw_deflate(data):
    return zlib.compress(data)[2:-4]


def two_members(data):
    return gzip.compress(data[:9]) + gzip.compress(data[9:])


@given(cuts, st.sampled_from([gzip.compress, zlib.compress, raw_deflate, two_members]))
async def test_a_compressed_echo_is_redacted_however_it_is_cut(at, compress):
    pieces = cut(compress(b"key=" + SECRET + b"!"), at)
    assert b"".join(await scrubbed(pieces, content_encoding=b"GZIP")) == b"key=" + STARS + b"!"


async def test_a_bomb_comes_out_in_bounded_pieces_and_a_cut_stream_is_an_error():
    packed = gzip.compress(bytes(20 << 20))
    sizes = [len(piece) for piece in await scrubbed([packed], content_encoding=b"gzip")]
    assert (sum(sizes), max(sizes)) == (20 << 20, CHUNK_BYTES)
    with pytest.raises(ConnectionError):
        await scrubbed([packed[:-20]], content_encoding=b"gzip")


@given(cuts, cuts)
async def test_a_websocket_message_is_redacted_across_its_fragments(fragments, at):
    server, client = Connection(ConnectionType.SERVER), Connection(ConnectionType.CLIENT)
    frames = [
        frame
        for part in cut(f"é{VALUE}é", fragments)
        for frame in (events.TextMessage(part, message_finished=False), events.Ping(SECRET))
    ]
    ending = [events.TextMessage(""), events.CloseConnection(1000, VALUE)]
    wire = b"".join(map(server.send, frames + ending))
    client.receive_data(b"".join(await scrubbed(cut(wire, at), 101)))
    *received, close = client.events()
    texts = [each.data for each in received if isinstance(each, events.TextMessage)]
    assert "".join(texts) == f"é{STARS.decode()}é"
    assert {each.payload for each in received if isinstance(each, events.Ping)} == {STARS}
    assert close.reason == STARS.decode()


@given(cuts)
async def test_a_grpc_message_is_passed_on_whole_before_the_next_comes(at):
    first, second = (b"\0" + len(text).to_bytes(4) + text for text in (b"a" + SECRET, b"word"))
    pieces = [piece for piece in cut(first, at) if piece]
    out = await scrubbed([*pieces, second, [(b"x", SECRET)]], content_type=b"application/grpc")
    assert b"".join(out[: len(pieces)]) == first.replace(SECRET, STARS)
    assert out[len(pieces) :][:2] == [second, [(b"x", STARS)]]


async def test_a_compressed_grpc_message_is_not_passed_on():
    with pytest.raises(ConnectionError):
        await scrubbed([b"\1\0\0\0\1x"], content_type=b"application/grpc+proto")
