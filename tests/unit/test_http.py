"""Routes, requests and the OpenAPI document, all of which follow from the protos."""

import json
import re
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openapi_spec_validator import validate

from skerry._services import METHODS
from skerry.errors import InvalidArgumentError
from skerry.v1 import audit_pb2, process_pb2
from skerry_services.api.http import decoding, limits, openapi, routes
from skerry_services.api.http.resuming import Position, continuation

BY_NAME = {route.method.name: route for route in routes.ROUTES}
PAGE = Path(__file__).parents[2] / "docs/http.md"


def decode(verb, url, body=b""):
    path, _, query = url.partition("?")
    ((route, variables),) = (each for each in routes.matching(path) if each[0].verb == verb)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return decoding.to_request(route, variables, query, body)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_has_a_route_that_leads_to_it_alone(name):
    route = BY_NAME[name]
    assert re.fullmatch(r"(GET|POST|PUT|PATCH|DELETE) /v1/\S+", route.option.route)
    path = route.shape.replace("{}", "name:tag")
    found = [each for each in routes.matching(path) if each[0].verb == route.verb]
    assert found == [(route, dict.fromkeys(route.variables, "name:tag"))]
    request = decode(route.verb, route.shape.replace("{}", "7"))
    assert all(str(attrgetter(variable)(request)) == "7" for variable in route.variables)

    option, asked, answered = route.option, route.method.input_type, route.method.output_type
    assert option.body in ("", "*", *asked.fields_by_name)
    assert not (option.body and (option.raw_body or route.verb in ("GET", "DELETE")))
    for field, kind in ((option.raw_body, asked), (option.raw_response, answered)):
        assert not field or kind.fields_by_name[field].type == kind.fields[0].TYPE_BYTES
    assert route.method.client_streaming or not option.raw_body
    if route.method.server_streaming and continuation(route):
        position = Position(route)
        last_id = position.after(route.response_type()).replace("/", "x/")
        assert position.resume(route.request_type(), last_id)[0].option.resume_field


def test_the_openapi_document_is_valid_and_has_every_method():
    document = json.loads(json.dumps(openapi.document()))
    validate(document)
    operations = [each for path in document["paths"].values() for each in path.values()]
    assert sorted(each["operationId"] for each in operations) == sorted(METHODS)
    assert all(each["description"] for each in operations)
    memory = document["components"]["schemas"]["Sandbox"]["properties"]["memory_mib"]
    assert (memory["type"], memory["description"]) == ("integer", "Memory. The default is 512.")


def test_the_page_has_every_limit():
    table = PAGE.read_text().partition("## Limits")[2]
    values = {value for name, value in vars(limits).items() if name.isupper()}
    assert set(map(int, re.findall(r"\d+", table))) == values


def test_the_path_the_query_and_the_body_fill_one_request():
    body = '\ufeff{"id": "other", "idle": {"pauseAfter": "1.5s"}, "name": null}\r\n'.encode()
    request = decode("PATCH", "/v1/sandboxes/a%2Fb+c?update_mask=idle,policy&requestId=x+y", body)
    assert (request.sandbox.id, request.request_id) == ("a/b+c", "x y")
    assert request.sandbox.idle.pause_after.ToMilliseconds() == 1500
    assert request.update_mask.paths == ["idle", "policy"]

    request = decode("GET", "/v1/audit?filter.kinds=deny&filter.kinds=KIND_SECRET_USE&page_size=5")
    kinds = [audit_pb2.AuditRecord.KIND_DENY, audit_pb2.AuditRecord.KIND_SECRET_USE]
    assert (request.filter.kinds, request.page_size) == (kinds, 5)
    labels = decode("GET", "/v1/sandboxes?labels.a.b=1&labels%5Bc%5D=%26").labels
    assert labels == {"a.b": "1", "c": "&"}
    assert decode("DELETE", "/v1/sandboxes/x?allow_missing").allow_missing


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"shel": "x"}, "no field 'shel'; did you mean shell?"),
        ({"command": "x"}, "RunProcessRequest has sandbox, argv, shell"),
        ({"argv": "ls"}, "argv must be a list"),
        ({"argv": ["ls", 1]}, "argv[1] must be a string"),
        ({"env": {"A": 1}}, "env['A'] must be a string"),
        ({"timeout": 5}, 'timeout must be a string like "1.5s"'),
        ({"timeout": "5m"}, "timeout"),
        ({"stdin": "hello, world"}, "stdin must be base64"),
        ({"keep_stdin_open": "yes"}, "keep_stdin_open must be true or false"),
        ({"request_id": "a", "requestId": "b"}, "'request_id' is given twice"),
        (b'{"shell": "a", "shell": "b"}', "'shell' is given twice"),
        (b'{"shell": "\\ud800"}', "shell"),
        (b"[]", "the body must be a JSON object"),
        (b"{'shell': 1}", "not JSON: Expecting property name"),
        ('{"shell": "é"}'.encode("latin-1"), "it is not UTF-8"),
        (b"[" * 60_000, "nested more than 16 deep"),
        ({"argv": [""] * 70_000}, "more than 65536 commas and brackets"),
        (b'"' + b'\\"' * 1_000_000, "not JSON"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_by_name(body, complaint):
    with pytest.raises(InvalidArgumentError, match=re.escape(complaint)):
        decode("POST", "/v1/sandboxes/x/processes", body)


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("filter.hots=x", "no field 'filter.hots'; did you mean host?"),
        ("filter=x", "filter must be given in parts"),
        ("page_size.x=1", "no field 'page_size.x'"),
        ("page_size=many", "'page_size' must be a number"),
        ("page_size=99999999999", "page_size"),
        ("page_size=1&pageSize=2", "given twice"),
        ("filter.kinds=denied", "must be one of KIND_ALLOW, KIND_DENY"),
        ("filter.host=%ff", "'filter.host' must be UTF-8"),
    ],
)
def test_a_bad_query_is_refused_by_name(query, complaint):
    with pytest.raises(InvalidArgumentError, match=re.escape(complaint)):
        decode("GET", f"/v1/audit?{query}")


def test_brackets_in_a_string_are_not_nesting():
    shell = '\\"[{,' * 100_000
    assert decode("POST", "/v1/sandboxes/x/processes", {"shell": shell}).shell == shell


NAMES = st.sampled_from([*METHODS["CreateSandbox"].output_type.fields_by_name, "lifetime", "allow"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
SCALARS |= st.sampled_from(["1e999s", "infs", "-1s", "9" * 30 + "s", "0000-00-00T00:00:00Z"])
VALUES = st.recursive(SCALARS, lambda each: st.lists(each) | st.dictionaries(NAMES, each))


@given(st.dictionaries(NAMES, VALUES, max_size=1), st.lists(NAMES, max_size=2), st.text())
def test_nothing_but_a_refusal_comes_of_any_request(body, names, text):
    for query, given_body in (("", body), (f"sandbox.{'.'.join(names)}={text}", b"")):
        with suppress(InvalidArgumentError):
            decode("POST", f"/v1/sandboxes?{query}", given_body)


def test_a_run_is_continued_by_an_attach():
    run = BY_NAME["RunProcess"]
    position = Position(run)
    assert position.after(process_pb2.ProcessEvent(start={"process": "prc-1"})) == "prc-1/0"
    last_id = position.after(process_pb2.ProcessEvent(offset=5, stderr=b"abc"))
    route, request = Position(run).resume(run.request_type(sandbox="s", shell="x"), last_id)
    assert route is BY_NAME["AttachProcess"]
    assert request == route.request_type(sandbox="s", process="prc-1", offset=8)
    for bad in ("8", "prc-1/", "prc-1/-1", "prc-1/" + "9" * 19, "a/b/1", "\udcff/1"):
        with pytest.raises(InvalidArgumentError, match="Last-Event-ID"):
            Position(run).resume(run.request_type(), bad)
