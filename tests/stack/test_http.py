"""The API over HTTP, as curl and a plain client see it."""

import base64
import json
import socket
import subprocess
from http.client import IncompleteRead
from pathlib import Path
from urllib.parse import quote

import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect as open_socket

from tests.support import guest_servers
from tests.support.assets import ROOT
from tests.support.manual import Reader, example
from tests.support.waiting import eventually
from tests.support.web import Web, events


@pytest.fixture(scope="module")
def web(stack):
    return Web(stack)


@pytest.fixture
def processes(sandbox):
    return f"/v1/sandboxes/{sandbox.id}/processes"


def curl(web, path, *options):
    key = f"Authorization: {web.key['Authorization']}"
    command = ["curl", "-sS", "--fail-with-body", "-H", key, *options, web.address + path]
    return subprocess.run(command, check=True, capture_output=True).stdout


def connect(web):
    host, _, port = web.address.partition(":")
    return socket.create_connection((host, int(port)), timeout=90)


def output_of(seen):
    return b"".join(base64.b64decode(each.get("data", {}).get("stdout", "")) for each in seen)


def test_create_and_run_each_take_one_curl(stack, web):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    parent = f"traceparent: 00-{trace_id}-00f067aa0ba902b7-01"
    body = '{"name": "by-curl", "labels": {"made by": "a&b"}}'
    made = json.loads(curl(web, "/v1/sandboxes", "-d", body, "-H", parent))
    assert (made["state"], made["memory_mib"]) == ("STATE_RUNNING", 512)

    run = ("/v1/sandboxes/by-curl/processes", "-d", '{"shell": "echo $((6 * 7)); exit 3"}')
    start, printed, exit, end = events(curl(web, *run).splitlines())
    assert (printed["data"]["stdout"], printed["data"]["text"]) == ("NDIK", "42\n")
    assert printed["id"] == f"{start['data']['start']['process']}/3"
    assert (exit["data"]["exit"]["code"], end["event"]) == (3, "end")
    printed, ending = curl(web, *run, "-H", "Accept: text/plain").splitlines()
    assert (printed, json.loads(ending)["exit"]["code"]) == (b"42", 3)

    path = "/v1/sandboxes/by-curl"
    assert web.ok("GET", "/v1/sandboxes?labels.made+by=a%26b")["sandboxes"][0]["id"] == made["id"]
    changed = web.ok("PATCH", path, {"idle": {"pauseAfter": "3600s"}})
    assert changed["idle"]["pause_after"] == "3600s"
    assert web.ok("POST", f"{path}:pause")["state"] == "STATE_PAUSED"
    assert web.ok("GET", f"{path}/trace")["trace_id"] == trace_id
    assert web.ok("DELETE", path) == web.ok("DELETE", f"{path}?allow_missing=true") == {}


def test_the_manuals_first_example_works(stack):
    printed = Reader(ROOT, stack.env).runs(example("http.md", "skerry env").text)
    before, readme, after = printed.partition((ROOT / "README.md").read_text())
    assert readme
    assert '"text": "hello\\n"' in before
    assert "\nLinux sbx-" in before
    assert [json.loads(line).get("state") for line in after.splitlines()] == ["STATE_PAUSED", None]


def test_a_run_continues_from_the_last_event_without_starting_again(web, sandbox, processes):
    shell = "echo x >> /tmp/runs; seq 1 30000; read -r line; seq 30001 60000"
    run = ("POST", processes, {"shell": shell, "keep_stdin_open": True})
    with web.open(*run) as response:
        stream = events(response)
        seen = [next(stream), next(stream)]
    process = seen[0]["data"]["start"]["process"]
    web.ok("POST", f"{processes}/{process}:write", {"close": True})
    with web.open(*run, Last_Event_ID=seen[-1]["id"]) as response:
        seen += events(response)
    assert output_of(seen).split() == [b"%d" % n for n in range(1, 60001)]
    assert sandbox.run("cat /tmp/runs").stdout == "x\n"

    attach = ("GET", f"{processes}/{process}:attach")
    with web.open(*attach, Last_Event_ID=str(len(output_of(seen)) - 6)) as response:
        assert output_of(events(response)) == b"60000\n"
    with web.open(*run, Last_Event_ID=seen[-1]["id"]) as response:
        assert response.status == 204


def test_an_error_in_mid_stream_is_an_event(stack, web):
    with stack.client.create() as doomed:
        run = {"shell": r"printf '\xe2\x82'; read -r _; printf '\xac'; sleep 600"}
        path = f"/v1/sandboxes/{doomed.id}/processes"
        with web.open("POST", path, run | {"keep_stdin_open": True}) as response:
            stream = (each for each in events(response) if "data" in each)
            process = next(stream)["data"]["start"]["process"]
            assert next(stream)["data"]["text"] == ""
            web.ok("POST", f"{path}/{process}:write", {"close": True})
            assert next(stream)["data"]["text"] == "€"
            doomed.delete()
            (failure,) = stream
    assert failure["event"] == "error"
    assert set(failure["data"]["error"]) == {"code", "reason", "message"}


def test_a_reader_that_leaves_ends_its_call(stack, web, processes):
    before = stack.sockets("dataplane")
    with web.open("POST", processes, {"shell": "sleep 600"}) as response:
        next(events(response))
        held = stack.sockets("dataplane") - before
    assert held
    eventually(lambda: held - stack.sockets("dataplane"))


def test_errors_have_a_status_a_reason_and_a_message(web, processes):
    run = {"shell": "true"}
    for key, reason in (("", "API_KEY_MISSING"), ("Bearer no", "API_KEY_INVALID")):
        assert web.refusal("GET", "/v1/sandboxes", Authorization=key)[:2] == (401, reason)
        assert web.refusal("POST", processes, run, Authorization=key)[:2] == (401, reason)
    assert web.refusal("GET", "/v1/nodes", Authorization="Bearer é")[0] == 401
    for request, headers, expected in (
        (("POST", "/v1/sandboxes/absent/processes", run), {}, (404, "SANDBOX_NOT_FOUND")),
        (("POST", processes, {"argv": ["absent"]}), {}, (400, "PROGRAM_NOT_FOUND")),
        (("POST", processes, run), {"Last_Event_ID": "7"}, (400, "BAD_EVENT_ID")),
        (("POST", processes, run), {"Content_Encoding": "gzip"}, (415, "UNSUPPORTED_BODY")),
        (("POST", "/v1/sandboxes", {"vcpus": 999}), {}, (400, "OUT_OF_LIMITS")),
        (("POST", "/v1/sandboxes", {"memory": 512}), {}, (400, "UNKNOWN_FIELD")),
        (("POST", "/v1/sandboxes", "name=x"), {}, (400, "BAD_JSON")),
        (("POST", "/v1/sandboxes", b" " * (4 << 20)), {}, (413, "BODY_TOO_LARGE")),
        (("POST", "/v1/sandboxes", iter([b" " * (4 << 20)])), {}, (413, "BODY_TOO_LARGE")),
        (("PUT", "/v1/sandboxes"), {}, (405, "WRONG_VERB")),
        (("GET", "/"), {}, (404, "ROUTE_NOT_FOUND")),
    ):
        assert web.refusal(*request, **headers)[:2] == expected


def test_what_is_not_http_is_refused_and_not_logged(stack, web):
    chunked = b"POST /v1/sandboxes HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    for junk in (
        b"\x16\x03\x01 junk\r\n\r\n",
        b"GET /" + b"a" * 40_000 + b" HTTP/1.1\r\n",
        chunked,
    ):
        with connect(web) as connection:
            connection.sendall(junk)
            assert connection.recv(12).endswith(b" 400")
    assert "Traceback" not in (stack.layout.logs / "api.log").read_text()


def test_the_openapi_document_needs_no_key(web):
    assert "/v1/sandboxes" in web.ok("GET", "/v1/openapi.json", Authorization="")["paths"]


def test_files_are_raw_bodies(web, sandbox, tmp_path):
    (source := tmp_path / "source").write_bytes(content := bytes(range(256)) * 6000)
    files, query = f"/v1/sandboxes/{sandbox.id}/files", "?path=" + quote("/tmp/a b&c\n€")
    written = json.loads(curl(web, f"{files}:content{query}&mode=0600", "-T", source))
    assert (written["size_bytes"], written["mode"]) == (str(len(content)), 0o600)
    assert curl(web, f"{files}:content{query}") == content
    assert curl(web, f"{files}:content{query}&offset=65&length=3") == b"ABC"
    assert web.ok("PUT", f"{files}:content{query}", b"")["size_bytes"] == "0"
    assert curl(web, f"{files}:content{query}") == b""
    web.ok("DELETE", files + query)
    assert web.refusal("GET", f"{files}:content{query}")[:2] == (404, "FILE_NOT_FOUND")
    denied = f"{files}:content?path=/etc/new&user=user"
    for _ in range(5):
        assert web.refusal("PUT", denied, content)[0] == 403
        assert web.refusal("PUT", denied, content, Authorization="")[0] == 401
    assert "finish" in web.refusal("PUT", f"{files}:content{query}&finish=true", content)[2]


@pytest.mark.parametrize(
    "framing", ["Content-Length: 100\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n5\r\n"]
)
def test_an_upload_that_is_cut_changes_nothing(stack, web, sandbox, framing):
    sandbox.files.write("/tmp/cut/kept", "old")
    before = stack.sockets("dataplane")
    with connect(web) as connection:
        connection.sendall(
            f"PUT /v1/sandboxes/{sandbox.id}/files:content?path=/tmp/cut/kept HTTP/1.1\r\n"
            f"Host: x\r\nAuthorization: {web.key['Authorization']}\r\n{framing}new\r\n\r\n".encode()
        )
        held = eventually(lambda: stack.sockets("dataplane") - before)
    eventually(lambda: not held & stack.sockets("dataplane"))
    eventually(lambda: sandbox.run("ls -A /tmp/cut").stdout == "kept\n")
    assert sandbox.files.read("/tmp/cut/kept") == b"old"


def test_a_download_that_fails_does_not_look_whole(stack, web):
    with stack.client.create() as doomed:
        doomed.run("truncate -s 4G /tmp/large")
        with web.open("GET", f"/v1/sandboxes/{doomed.id}/files:content?path=/tmp/large") as body:
            assert body.read(10) == bytes(10)
            doomed.delete()
            with pytest.raises((ConnectionError, IncompleteRead)):
                body.read()


def test_a_port_is_a_websocket(stack, web, sandbox):
    servers = sandbox.start(["python3", "-c", Path(guest_servers.__file__).read_text()])
    assert next(servers.output()).data == b"ready\n"
    path = f"/v1/sandboxes/{sandbox.id}/ports/{{}}:connect"

    def dial(port=guest_servers.ECHO):
        return open_socket(f"ws://{web.address}{path.format(port)}", additional_headers=web.key)

    with dial() as echo:
        assert json.loads(echo.recv(90)) == {"connected": True}
        for frame in (b"\xff\0", '{"data": "aGk="}', b""):
            echo.send(frame)
        *data, ended = echo
    assert (b"".join(data), json.loads(ended)) == (b"\xff\0hi4", {"ended": True})
    assert echo.close_code == 1000

    with dial() as echo:
        echo.recv(90)
        echo.send('{"date": ""}')
        assert json.loads(echo.recv(90))["error"]["reason"] == "UNKNOWN_FIELD"
        with pytest.raises(ConnectionClosedError, match="4400"):
            echo.recv(90)

    for has_ended in (False, True):
        before = stack.sockets("dataplane")
        with dial(guest_servers.FLOOD if has_ended else guest_servers.ECHO) as left:
            left.recv(90)
            held = stack.sockets("dataplane") - before
            if has_ended:
                left.send(b"")
            left.close_timeout = 0
        eventually(lambda held=held: held - stack.sockets("dataplane"))

    with pytest.raises(InvalidStatus) as refusal:
        dial(8009)
    assert json.loads(refusal.value.response.body)["error"]["reason"] == "PORT_CLOSED"
    assert web.refusal("GET", path.format(8009))[:2] == (426, "WEBSOCKET_NEEDED")

    previews = f"/v1/sandboxes/{sandbox.id}/previews"
    made = web.ok("POST", previews, {"port": guest_servers.WEB})
    assert [each["id"] for each in web.ok("GET", previews)["previews"]] == [made["id"]]
    preview = f"{previews}/{made['id']}"
    assert web.ok("GET", preview) == made | {"token": "", "url": ""}
    web.ok("DELETE", preview)
    assert web.refusal("GET", preview)[:2] == (404, "PREVIEW_NOT_FOUND")
    servers.kill()


def test_a_repeated_cancel_spares_a_newer_build(web):
    reserve = ("POST", "/v1/builds", {"name": "reserved", "reserve_only": True})
    cancel = ("POST", "/v1/builds/reserved:cancel")
    web.ok(*reserve)
    assert web.ok(*cancel, {"request_id": "first"})["state"] == "STATE_CANCELLED"
    newer = f"/v1/builds/{web.ok(*reserve)['id']}"
    web.ok(*cancel, {"request_id": "first"})
    assert web.ok("GET", newer)["state"] == "STATE_WAITING"
    web.ok(*cancel, {"request_id": "second"})
    assert web.ok("GET", newer)["state"] == "STATE_CANCELLED"


def test_a_join_token_is_shown_without_its_secret(web):
    made = web.ok("POST", "/v1/joinTokens", {"node": "worker"})
    path = f"/v1/joinTokens/{made['id']}"
    shown = web.ok("GET", path)
    assert (shown["node"], shown["token"]) == ("worker", "")
    web.ok("DELETE", path)
    assert web.refusal("GET", path)[:2] == (404, "JOIN_TOKEN_NOT_FOUND")


def test_a_template_is_built_from_an_upload(web, tmp_path):
    (tmp_path / "note").write_text("hello")
    subprocess.run(["tar", "-cf", "context.tar", "note"], cwd=tmp_path, check=True)
    upload = json.loads(curl(web, "/v1/uploads", "--data-binary", f"@{tmp_path}/context.tar"))
    dockerfile = "FROM base\nCOPY note /note\nRUN cat /note\n"
    asked = {"name": "over-http", "dockerfile": dockerfile, "context_upload": upload["sha256"]}
    watch = ("GET", f"/v1/builds/{web.ok('POST', '/v1/builds', asked)['id']}:watch")
    with web.open(*watch) as response:
        seen = [next(each for each in events(response) if "data" in each)]
    with web.open(*watch, Last_Event_ID=seen[0]["id"]) as response:
        seen += (each for each in events(response) if "data" in each)
    with web.open(*watch) as response:
        whole = list(events(response))
    logs = ["".join(each["data"].get("log", "") for each in told) for told in (seen, whole)]
    assert logs[0] == logs[1]
    assert "hello" in logs[0]
    built = seen[-2]["data"]["end"]["template"]
    web.ok("POST", "/v1/templates/over-http:latest:tag", {"tag": "stable"})
    assert web.ok("GET", "/v1/templates/over-http:stable")["id"] == built
    web.ok("DELETE", f"/v1/templates/{built}")


def test_volumes_are_made_listed_and_deleted(web):
    made = web.ok("POST", "/v1/volumes", {"name": "over-http", "size_mib": 1024})
    assert made in web.ok("GET", "/v1/volumes")["volumes"]
    assert web.refusal("POST", "/v1/volumes", {"name": "over-http"})[0] == 409
    web.ok("DELETE", "/v1/volumes/over-http")
    assert web.refusal("GET", "/v1/volumes/over-http")[0] == 404
