"""Access tokens, deadlines and metrics, as a gRPC client uses them."""

import hashlib

import pytest
from google.protobuf.message_factory import GetMessageClass

from skerry import errors
from skerry._services import METHODS
from skerry._transport import BlockingTransport, drive
from skerry.config import Connection
from tests.support.waiting import eventually

GUEST_SERVICES = ("ProcessService", "FileService", "PortService", "MetricsService")


@pytest.fixture(scope="module")
def call(stack):
    """Returns a method's first response. Its caller is the stack's key, or else `token`."""
    url, key = stack.credentials

    def call(name, token=key, **fields):
        transport, method = BlockingTransport(Connection(url, token)), METHODS[name]
        request = GetMessageClass(method.input_type)(**fields)

        async def requests():
            yield request

        sent = requests() if method.client_streaming else request
        try:
            if method.server_streaming:
                return drive(anext(transport.stream(name, sent)))
            return drive(transport.call(name, sent))
        finally:
            drive(transport.close())

    return call


def reason(call, *arguments, **fields):
    try:
        call(*arguments, **fields)
    except errors.SkerryError as error:
        return error.reason
    return None


def test_a_token_opens_its_own_methods_of_its_own_sandbox_and_nothing_else(stack, sandbox, call):
    volume = stack.client.volumes.create("for-a-token")
    guest = {n for n, m in METHODS.items() if m.containing_service.name in GUEST_SERVICES}
    files = {n for n, m in METHODS.items() if m.containing_service.name == "FileService"}
    tokens = [
        ({"sandbox": sandbox.id}, {*guest, "GetSandbox", "GetIngress"}),
        ({"ports": sandbox.id}, {"ConnectPort", "GetIngress"}),
        ({"volume": volume.id}, files - {"CreateWatch", "PollWatch"}),
        ({"upload": "alias"}, {"CreateUpload"}),
    ]
    with stack.client.create() as other:
        for opens, methods in tokens:
            token = call("CreateAccessToken", **opens).token
            for name, method in METHODS.items():
                fields = {"sandbox": other.id} if name in methods - {"CreateUpload"} else {}
                if fields or name not in methods:
                    assert reason(call, name, token, **fields) == "TOKEN_TOO_NARROW", method.name
    stack.client.volumes.delete(volume.id)


def test_a_token_is_shown_no_policy_and_ends_with_its_time_or_its_sandbox(stack, call):
    with stack.client.create(allow=["api.test"], labels={"a": "b"}, env={"A": "1"}) as box:
        token = call("CreateAccessToken", sandbox=box.id).token
        seen = call("GetSandbox", token, sandbox=box.id)
        assert (dict(seen.env), list(seen.policy.allow), dict(seen.labels)) == ({"A": "1"}, [], {})
        brief = call("CreateAccessToken", sandbox=box.id, ttl={"seconds": 1}).token
        eventually(lambda: reason(call, "GetSandbox", brief, sandbox=box.id) == "TOKEN_EXPIRED")
        forged = token.replace(".sandbox.", ".ports.")
        assert reason(call, "GetIngress", forged, sandbox=box.id) == "TOKEN_INVALID"
    assert reason(call, "GetSandbox", token, sandbox=box.id) == "SANDBOX_NOT_FOUND"


def test_a_signature_buys_one_file(sandbox, call):
    token = call("CreateAccessToken", sandbox=sandbox.id).token
    signature = hashlib.sha256(f"/etc/passwd:read::{token}".encode()).digest()
    bought = call("RedeemSignature", path="/etc/passwd", signature=signature).token
    assert call("ReadFile", bought, sandbox=sandbox.id, path="/etc/passwd").data.startswith(b"root")
    for name, path in (("ReadFile", "/etc/shadow"), ("WriteFile", "/etc/passwd")):
        assert reason(call, name, bought, sandbox=sandbox.id, path=path) == "TOKEN_TOO_NARROW"


@pytest.mark.long
def test_a_deadline_suspends_a_busy_sandbox_which_is_then_kept_for_a_time(stack, call):
    asked = {
        "deadline": {"after": {"seconds": 3600}, "action": "ACTION_SUSPEND_DISK"},
        "idle": {"manual_wake": True},
    }
    with stack.client.get(call("CreateSandbox", sandbox=asked).id) as box:
        busy = box.start("sleep 1000")
        first = call("GetSandboxMetrics", sandbox=box.id).samples[-1]
        assert 0 < first.disk_used_bytes < first.disk_bytes <= 8192 << 20
        call("SetSandboxDeadline", sandbox=box.id, after={"seconds": 1})
        with pytest.raises(errors.FailedPreconditionError):
            busy.communicate()
        eventually(lambda: call("GetSandbox", sandbox=box.id).disk_only)
        assert reason(call, "GetSandboxMetrics", sandbox=box.id) == "SANDBOX_NOT_RUNNING"
        call("UpdateSandbox", sandbox={"id": box.id, "idle": {"keep_suspended": {"seconds": 1}}})
        eventually(lambda: reason(call, "GetSandbox", sandbox=box.id) == "SANDBOX_NOT_FOUND")
