"""The object store against what S3 can answer and the real server of the stack tier never does."""

import re
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from skerry.errors import NotFoundError, UnavailableError
from skerry_common import ids
from skerry_common.settings import Settings
from skerry_services.controller.objects import Objects

ORGANISATION, SNAPSHOT = ids.new("org"), ids.new("snp")
KEY = f"{SNAPSHOT}.disk.0"


def xml(body, status=200):
    return web.Response(status=status, text=f'<?xml version="1.0" encoding="UTF-8"?>\n{body}')


def error(status, code):
    return xml(f"<Error><Code>{code}</Code><Message>Some: words</Message></Error>", status)


@pytest.fixture
def answers():
    """What the server says, in turn: each a response, or a function from a query and a body."""
    return []


@pytest.fixture
async def objects(answers, monkeypatch):
    async def answer(request):
        body, given = await request.read(), answers.pop(0)
        return given if isinstance(given, web.Response) else given(request.query, body)

    async with RawTestServer(answer, host="127.0.0.1") as server:
        monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "key")
        yield Objects(Settings(object_store_url="s3://bucket/prefix"))


@pytest.fixture
async def ticket(objects):
    async with objects.ticket(ORGANISATION, SNAPSHOT) as ticket:
        yield ticket


async def test_a_missing_bucket_is_not_taken_for_a_lost_object(objects, ticket, answers):
    answers += [error(404, "NoSuchKey"), error(404, "NoSuchBucket")]
    with pytest.raises(NotFoundError):
        await objects.get(ticket, KEY)
    with pytest.raises(UnavailableError, match=r"\(NoSuchBucket\)"):
        await objects.get(ticket, KEY)


async def test_a_first_snapshot_goes_on_to_the_put_that_makes_the_bucket(objects, ticket, answers):
    shared = "base-a.manifest.json"
    answers += [error(404, "NoSuchBucket") for _ in range(2)]
    with pytest.raises(NotFoundError):
        await objects.get(ticket, shared)
    async with objects.ticket(ORGANISATION) as only_to_read:
        with pytest.raises(UnavailableError, match=r"\(NoSuchBucket\)"):
            await objects.get(only_to_read, shared)


async def test_a_refusal_is_named_by_its_code_and_a_slow_down_is_not_one(objects, ticket, answers):
    answers += [error(503, "SlowDown"), error(403, "SignatureDoesNotMatch")]
    with pytest.raises(UnavailableError, match=r"\(SignatureDoesNotMatch\)"):
        await objects.put(ticket, KEY, b"content")


async def test_a_put_outlasts_a_store_that_is_away_for_seconds(objects, ticket, answers):
    back = time.monotonic() + 2

    def restarting(*_):
        if time.monotonic() >= back:
            return web.Response(headers={"ETag": '"1"'})
        answers.append(restarting)
        return error(503, "ServiceUnavailable")

    answers.append(restarting)
    await objects.put(ticket, KEY, b"content")


async def test_a_listing_goes_on_past_an_empty_page(objects, answers):
    def page(after, numbers, token):
        def answer(query, _):
            assert query.get("continuation-token") == after
            listed = "".join(
                f"<Contents><Key>prefix/{ORGANISATION}/{KEY}{number}</Key><Size>1</Size>"
                "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                for number in numbers
            )
            more = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
            return xml(f"<ListBucketResult>{listed}{more}</ListBucketResult>")

        return answer

    answers += [page(None, range(1000), "a+/="), page("a+/=", [], "b"), page("b", [1000], "")]
    assert await objects.keys(ORGANISATION) == [f"{KEY}{number}" for number in range(1001)]


async def test_a_delete_fails_if_one_key_stays_though_the_status_is_200(objects, answers):
    sizes = []

    def keep_the_odd_one(_, body):
        sizes.append(len(keys := re.findall("<Key>.*?</Key>", body.decode())))
        kept = f"<Error>{keys[0]}<Code>AccessDenied</Code><Message>No</Message></Error>"
        gone = "".join(f"<Deleted>{key}</Deleted>" for key in keys)
        return xml(f"<DeleteResult>{kept if len(keys) == 1 else gone}</DeleteResult>")

    answers += [keep_the_odd_one] * 2
    with pytest.raises(UnavailableError, match="AccessDenied"):
        await objects.delete(ORGANISATION, [f"{KEY}{number}" for number in range(1001)])
    assert sorted(sizes) == [1, 1000]
