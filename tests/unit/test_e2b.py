"""The parts of the E2B service that only translate."""

import asyncio
import gzip
import re
from contextlib import aclosing
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from skerry.v1 import sandbox_pb2, template_pb2
from skerry_common import ids, rules
from skerry_common.web import PIECE_BYTES
from skerry_services.api import tokens
from skerry_services.api.builds import dockerfile, words
from skerry_services.e2b import failures, limits, room, wire
from skerry_services.e2b.control import describing, names, network, steps
from skerry_services.e2b.envd import connect
from skerry_services.e2b.envd.processes import whole_characters
from skerry_services.e2b.ports import visits

ALL = "0.0.0.0/0"
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=30)
RANGES = st.lists(
    st.builds(
        lambda last, bits: IPv4Network((f"11.0.0.{last}", bits), strict=False),
        st.integers(0, 255),
        st.sampled_from([0, 8, 24, 25, 28, 31, 32]),
    ),
    max_size=5,
)


def policy_of(**options):
    return network.to_policy(wire.parse(network.Outbound, options), has_internet=True)


def instructions_of(*listed, parent=None, **recipe):
    fields = {"fromImage": "e2bdev/base", "steps": list(listed)} | recipe
    request = steps.to_request(wire.parse(steps.Recipe, fields), parent)
    parsed = dockerfile.parse(request.dockerfile, needs_source=False, contexts=["hash"])
    return request, [each for each in parsed.steps if each.line > steps.HEAD_LINES]


@given(RANGES, RANGES, st.integers(0, 255))
def test_a_policy_decides_each_address_as_e2b_would(allowed, denied, last):
    address = IPv4Address(f"11.0.0.{last}")
    policy = policy_of(allowOut=list(map(str, allowed)), denyOut=list(map(str, denied)))

    def matches(texts, use):
        return any(r.pattern == "*" or address in r.network for r in rules.parse(texts, use))

    is_open = matches(policy.allow, rules.Use.ALLOW) and not matches(policy.deny, rules.Use.DENY)
    assert is_open == (any(address in n for n in allowed) or not any(address in n for n in denied))


def test_tls_is_read_only_where_a_header_is_set():
    header = {"transform": {"headers": {"A": "x ${e2b.secrets.Key}"}}}
    policy = policy_of(
        denyOut=[ALL], allowOut=["*.API.test", "b.test"], rules={"eu.api.test": [header]}
    )
    assert policy.allow == ["*.api.test", "tls://b.test", "b.test:80"]
    assert (policy.headers[0].value, network.secrets_of(policy)) == ("x ${secrets.Key}", {"key"})


@pytest.mark.parametrize("text", ["a.test, *", "@forge", "GET *", "tcp://a.test:22", "1.2.3", ""])
def test_an_allowed_name_cannot_spell_a_wider_rule(text):
    with pytest.raises(InvalidArgumentError, match="is not an address, a domain"):
        policy_of(denyOut=[ALL], allowOut=[text])


def test_an_option_is_refused_by_name_unless_it_asks_for_nothing():
    assert policy_of(egressProxy=None, later={}).allow == ["*"]
    with pytest.raises(InvalidArgumentError, match="does not support the option 'later'"):
        policy_of(later=False)
    with pytest.raises(InvalidArgumentError, match=r"does not support '\$\{e2b.identity"):
        policy_of(rules={"a.test": [{"transform": {"headers": {"A": "${e2b.identity.tokens.a}"}}}]})


@given(TEXT)
def test_a_command_reaches_the_shell_as_it_was_given(command):
    _, (run,) = instructions_of({"type": "RUN", "args": [command]})
    assert (run.words[-1] if run.is_json else run.rest, run.heredocs) == (command, {})


@given(TEXT.filter(lambda text: "$" not in text))
def test_a_variable_keeps_its_value(value):
    request, (*_, env) = instructions_of({"type": "ENV", "args": ["A", value]})
    (word,) = env.words
    assert words.expand(word, request.args, "\\") == f"A={value}"


@given(TEXT.filter(str.isprintable))
def test_a_path_is_never_expanded(name):
    copy = {"type": "COPY", "args": ["a", f"/to/{name}"], "filesHash": "hash"}
    _, (copy, workdir) = instructions_of(copy, {"type": "WORKDIR", "args": [f"/a{name}z"]})
    assert words.expand(copy.words[1], {}, "\\", has_quotes=False) == f"/to/{name}"
    if "/" not in name:
        assert words.expand(workdir.words[0], {}, "\\") == f"/a{name}z"


def test_steps_begin_as_the_parent_left_off_and_a_failure_names_its_step():
    request, found = instructions_of(
        {"type": "RUN", "args": ["id", "root"]},
        {"type": "COPY", "args": ["src/**/*.py", "lib", "", "0755"], "filesHash": "hash"},
        {"type": "RUN", "args": ["make"], "force": True},
        parent=template_pb2.Template(id="tpl-a", user="app", cwd="/app"),
    )
    assert [each.title for each in found] == [
        *("USER root", "RUN id", "USER app"),
        'COPY --from=hash --chown=app --chmod=0755 ["src", "/app/lib/"]',
        "RUN make",
    ]
    assert request.no_cache_from_line == found[-1].line
    for line, failure, step in (
        (found[1].line, "", "1"),
        (found[-1].line, "", "3"),
        (1, "", "base"),
        (0, "FROM image: it is not there", "base"),
        (0, "the start, 'x': it ended", "finalize"),
    ):
        assert (
            steps.to_reason(template_pb2.Build(failure_line=line, failure=failure))["step"] == step
        )


@pytest.mark.parametrize(
    "step",
    [
        {"type": "USER", "args": ["a\nRUN id"]},
        {"type": "WORKDIR", "args": ["/a\nRUN id"]},
        {"type": "ENV", "args": ["A=1 B", "2"]},
        {"type": "ENV", "args": ["A", "1", "B"]},
        {"type": "COPY", "args": ["a", "b", "a --link"], "filesHash": "hash"},
        {"type": "COPY", "args": ["a", "b"]},
        {"type": "RUN", "args": []},
        {"type": "ADD", "args": ["a", "b"]},
    ],
)
def test_a_step_cannot_write_another(step):
    with pytest.raises(InvalidArgumentError):
        instructions_of(step)


@given(st.binary(max_size=8))
def test_a_build_has_one_uuid(seed):
    id = ids.derived("bld", seed)
    assert names.from_uuid(names.to_uuid(id)) == id
    with pytest.raises(NotFoundError):
        names.from_uuid("f" * 32)


@given(TEXT, st.binary(max_size=3), st.integers(1, 5))
def test_output_is_cut_between_characters_and_nothing_is_lost(text, tail, size):
    data, held, sent = text.encode(), b"", []
    for start in range(0, len(data), size):
        whole, held = whole_characters(held + data[start : start + size])
        sent.append(whole.decode())
    assert ("".join(sent), held) == (text, b"")
    assert b"".join(whole_characters(data + tail)) == data + tail


async def test_large_bodies_share_a_bound_and_small_ones_pass_it(monkeypatch):
    def posting(size, until):
        pieces = [bytes(size), b""]

        async def read(_):
            if len(pieces) == 1:
                await until.wait()
            return pieces.pop(0)

        request = SimpleNamespace(content_length=None, headers={})
        request.content = SimpleNamespace(read=read)
        return asyncio.create_task(wire.whole(request))

    large, ended = limits.SMALL_JSON_BYTES + 1, asyncio.Event()
    monkeypatch.setattr(limits, "ALL_JSON_BYTES", 2 * large)
    first, second, third, small = (posting(size, ended) for size in (*[large] * 3, large - 1))
    with pytest.raises(ResourceExhaustedError, match="too many large bodies"):
        await asyncio.wait_for(third, 60)
    first.cancel()
    ended.set()
    assert [len(await each) for each in (second, small)] == [large, large - 1]
    assert len(await posting(2 * large, ended)) == 2 * large


@pytest.fixture
async def streaming(monkeypatch):
    """A stream of messages that has begun, with the end that its client writes to."""
    monkeypatch.setattr(limits, "JSON_SECONDS", 0.05)
    content = asyncio.StreamReader()
    request = SimpleNamespace(content_type=connect._STREAM_TYPE, headers={}, content=content)
    async with aclosing(connect._messages(request, wire.Page)) as messages:
        yield content, messages


async def test_a_stream_may_rest_between_messages_and_not_within_one(streaming):
    content, messages = streaming
    message = b'\0\0\0\0\x0b{"limit":7}'
    for _ in range(2):
        asyncio.get_running_loop().call_later(0.1, content.feed_data, message)
        assert (await anext(messages)).limit == 7
    content.feed_data(message[:-1])
    with pytest.raises(InvalidArgumentError, match="a message did not arrive"):
        await asyncio.wait_for(anext(messages), 60)


async def test_a_message_keeps_its_room_while_it_is_handled(streaming, monkeypatch):
    content, messages = streaming
    size = limits.SMALL_JSON_BYTES + 1
    monkeypatch.setattr(limits, "ALL_JSON_BYTES", size + 5)
    content.feed_data(size.to_bytes(5) + b"{}".ljust(size))
    await anext(messages)
    with room.holding() as hold:
        with pytest.raises(ResourceExhaustedError):
            hold(size)
        content.feed_eof()
        assert await anext(messages, None) is None
        hold(size)


async def test_gzip_comes_out_in_bounded_pieces_and_must_be_whole():
    async def unpacked(data):
        async def pieces():
            for start in range(0, len(data), 1000):
                yield data[start : start + 1000]

        return [piece async for piece in wire.gunzipped(pieces())]

    packed = gzip.compress(bytes(3 << 20)) + gzip.compress(b"second")
    found = await unpacked(packed)
    assert (b"".join(found), max(map(len, found))) == (bytes(3 << 20) + b"second", PIECE_BYTES)
    for broken, cause in ((packed[:-1], "cut short"), (packed + b"junk", "not valid gzip")):
        with pytest.raises(InvalidArgumentError, match=cause):
            await unpacked(broken)


def test_the_table_of_limits_is_true():
    table = (Path(__file__).parents[2] / "docs/e2b.md").read_text().partition("## Limits")[2]
    values = {value for name, value in vars(limits).items() if name.isupper()}
    assert set(map(int, re.findall(r"\b\d+\b", table))) == values


def test_a_variable_is_expanded_unless_its_dollar_is_escaped():
    _, (env,) = instructions_of({"type": "ENV", "args": ["A", r"$B \$B $HOME \$HOME"]})
    assert words.expand(env.words[0], {"B": "b"}, "\\") == "A=b $B /home/user $HOME"


def test_an_sdk_is_told_when_to_try_again_and_when_to_show_the_error():
    full = failures.of(ResourceExhaustedError("no room", "NO_CAPACITY")).as_response()
    assert (full.status, full.headers["Retry-After"]) == (503, "5")
    building = failures.of(UnavailableError("at step 2", "TEMPLATE_BUILDING")).as_response()
    assert (building.status, building.headers["Should-Retry"]) == (503, "false")


@pytest.mark.parametrize("expiry", [0, 2_000_000_000])
@pytest.mark.parametrize("kind", tokens.Kind)
def test_whatever_the_api_signs_is_known_for_a_credential_and_so_kept_from_guests(kind, expiry):
    token = tokens.sign(b"key", tokens.Grant(ids.new("sbx"), kind, ids.new("key"), expiry))
    assert visits.CREDENTIAL.fullmatch(token)


@pytest.mark.parametrize("text", ["{", "[]", '{"network": 1}', "[" * 100_000], ids=len)
def test_options_that_another_client_has_spoilt_count_as_none(text):
    assert describing.options_of(sandbox_pb2.Sandbox(annotations={describing.OPTIONS: text})) == {}
