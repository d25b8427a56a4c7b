"""Every public method, from the descriptors, called by those who must not get through.

Each request is aimed at real things of one tenant. That tenant's own key sends the same requests
last, which shows that they were aimed well.
"""

import json
import time
from urllib.parse import quote, urlencode

import grpc
import pytest
from google.protobuf import json_format

from skerry import Client, errors
from skerry._services import path_of
from skerry.v1.role_pb2 import ROLE_ADMIN, ROLE_MEMBER, ROLE_OPERATOR, ROLE_VIEWER
from skerry_common.calling import ACCEPTED
from skerry_services.api.http.routes import ROUTES
from skerry_services.api.roles import LEAST
from tests.support.tenants import Tenant
from tests.support.waiting import eventually
from tests.support.web import Web

BY_NAME = {route.method.name: route for route in ROUTES}
# These answer anyone, about the caller's own project or about no project. Any other must refuse.
ABOUT_THE_CALLER = {
    *("ListSandboxes", "ListVolumes", "ListSecrets", "ListTemplates", "ListBuilds", "ListEvents"),
    *("WatchEvents", "ListCheckpoints", "ListOrganisations", "CreateVolume", "CreateUpload"),
    *("ListNodes", "GetNode"),
}
# Their methods are for operators alone, whatever a proto comes to say.
FOR_OPERATORS = {
    *(
        n
        for n, r in BY_NAME.items()
        if r.method.containing_service.name in ("NodeService", "ClusterService")
    ),
    *("CreateOrganisation", "DeleteOrganisation", "CreateProject", "DeleteProject"),
} - {"ListNodes", "GetNode"}
NOT_THEIRS = ("NOT_FOUND", "PERMISSION_DENIED", "UNAUTHENTICATED")
SECRET_VALUE = "the-victims-value"
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


class Victim:
    def __init__(self, stack, tenant):
        self.tenant, self.secret = tenant, tenant.key("admin")
        self.client = client = Client(stack.address, self.secret)
        self.template = client.templates.build(
            "victims", dockerfile=f"FROM base\nENV B={SECRET_VALUE}\n", memory_mib=256
        )
        self.sandbox = box = client.create(template="victims", env={"A": SECRET_VALUE})
        client.secrets.set("victims", SECRET_VALUE, hosts="api.test")
        upload = json.load(
            Web(stack).open(
                "POST", "/v1/uploads", bytes(10240), Authorization=f"Bearer {self.secret}"
            )
        )
        self.ids = {
            "sandbox": box.id,
            "process": box.start("sleep 1000", detached=True).id,
            "checkpoint": box.checkpoint().id,
            "preview": box.ports.preview(80).id,
            "volume": client.volumes.create("victims", size_mib=16).id,
            "secret": client.secrets.list()[0].id,
            "template": self.template.id,
            "build": self.template.build,
            "upload": upload["sha256"],
            "organisation": tenant.organisation.id,
            "project": tenant.id,
            "key": client.keys.create().id,
        }

    def request(self, route):
        """Every field that can name something names the victim's."""
        ids, name = self.ids, route.method.name
        box = {"sandbox": ids["sandbox"]}
        plain = ids | {"node": "local", "join_token": "any", "watch": "any", "path": "/tmp/file"}
        plain |= {"destination": "/tmp/other", "tag": "mine", "port": 80, "argv": ["true"]}
        plain |= {"signal": 18, "finish": True, "filter": {"project": ids["project"]}}
        nested = {
            "CreateAccessToken": box,
            "CreateBuild": {
                "name": "b",
                "dockerfile": "FROM victims\n",
                "context_upload": ids["upload"],
            },
            "CreateCheckpoint": {"checkpoint": box},
            "CreateJoinToken": {},
            "CreateKey": {"key": {"project": ids["project"]}},
            "CreateOrganisation": {"organisation": {"name": "new"}},
            "CreatePreview": {"preview": box | {"port": 80}},
            "CreateProject": {"project": {"name": "new", "organisation": ids["organisation"]}},
            "CreateSandbox": {"sandbox": {"checkpoint": ids["checkpoint"]}},
            "CreateVolume": {"volume": {"name": f"v{time.time_ns()}", "size_mib": 16}},
            "DeleteSecret": {"name": "victims"},
            "GetSecret": {"secret": ids["secret"]},
            "RebootSandbox": box | {"disk_mib": 1024},
            "SetSandboxDeadline": box | {"after": {"seconds": 3600}},
            "SetSecret": {"secret": box | {"name": "s", "hosts": ["a.test"]}, "value": "value"},
            "UpdateProject": {"project": {"id": ids["project"], "egress_default": {}}},
            "UpdateSandbox": {"sandbox": {"id": ids["sandbox"], "labels": {"a": "b"}}},
            "WaitProcess": box | {"process": ids["process"], "timeout": {"nanos": 1_000_000}},
        }
        fields = route.method.input_type.fields_by_name
        return route.request_type(**nested.get(name, {n: plain[n] for n in fields if n in plain}))

    def state(self):
        client, box = self.client, self.sandbox
        kinds = (client.checkpoints, client.volumes, client.secrets, client.templates, client.keys)
        lists = [kind.list() for kind in (*kinds, client.projects, client.templates.builds)]
        seen = [each.info for each in client.list()], box.ports.previews(), box.files.list("/tmp")
        return lists, seen, [each.id for each in box.processes.list()]


@pytest.fixture(scope="module")
def victim(stack):
    with Tenant(stack) as tenant:
        yield Victim(stack, tenant)


def over_grpc(stack, route, request, key):
    """Returns the code, the reason, and the first of what it says."""
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with stack.channel() as channel:
        method = channel.stream_stream(path_of(route.method), None, route.response_type.FromString)
        call = method(iter([request.SerializeToString()]), metadata=metadata, timeout=120)
        try:
            is_silent = ACCEPTED in (call.initial_metadata() or ()) and route.is_socket
            return "OK", "", "" if is_silent else str(next(call, ""))
        except grpc.RpcError as failure:
            error = errors.from_rpc(failure, "")
            return error.code.name, error.reason, ""
        finally:
            call.cancel()


def over_http(stack, route, request, key):
    fields = json_format.MessageToDict(request, preserving_proto_field_name=True)
    path, option = route.path, route.option
    for variable in route.variables:
        outer, _, name = variable.rpartition(".")
        value = (fields[outer] if outer else fields).pop(name)
        path = path.replace(f"{{{variable}}}", quote(str(value), safe=""))
    body = b"" if option.raw_body and not route.is_socket else None
    if option.body:
        body, fields = (fields, {}) if option.body == "*" else (fields.pop(option.body, {}), fields)
    fields |= {f"filter.{name}": value for name, value in fields.pop("filter", {}).items()}
    fields.pop("finish", None)
    headers = {"Authorization": f"Bearer {key}" if key else ""} | (
        WEBSOCKET if route.is_socket else {}
    )
    with Web(stack).open(route.verb, f"{path}?{urlencode(fields)}", body, **headers) as response:
        if response.status < 300:
            is_stream = route.method.server_streaming
            return "OK", "", (response.read1() if is_stream else response.read()).decode()
        error = json.load(response)["error"]
        return error["code"], error["reason"], ""


def walk(stack, victim, key, names=BY_NAME):
    """By method: what both protocols, which must agree, answered."""
    answers = {}
    for name in names:
        route = BY_NAME[name]
        one, other = (
            ask(stack, route, victim.request(route), key) for ask in (over_grpc, over_http)
        )
        assert one[:2] == other[:2], name
        answers[name] = (*one[:2], one[2] + other[2])
    return answers


def test_with_no_key_or_one_that_does_not_work_every_method_refuses(stack, victim):
    revoked = victim.client.keys.create(role="admin")
    victim.client.keys.revoke(revoked.id)
    before = victim.state()
    for key, reason in (("", "MISSING"), ("skr_0", "INVALID"), (revoked.secret, "REVOKED")):
        expected = dict.fromkeys(BY_NAME, ("UNAUTHENTICATED", f"API_KEY_{reason}", ""))
        if not key:
            expected["RedeemSignature"] = ("UNAUTHENTICATED", "SIGNATURE_INVALID", "")
        assert walk(stack, victim, key) == expected
    assert victim.state() == before


@pytest.mark.parametrize(
    ("role", "number"), [("viewer", ROLE_VIEWER), ("member", ROLE_MEMBER), ("admin", ROLE_ADMIN)]
)
def test_a_role_that_is_too_weak_is_refused_in_its_own_project(stack, victim, role, number):
    assert {name for name, least in LEAST.items() if least == ROLE_OPERATOR} >= FOR_OPERATORS
    key, beyond = victim.tenant.key(role), [name for name in BY_NAME if LEAST[name] > number]
    before, refusal = victim.state(), ("PERMISSION_DENIED", "ROLE_TOO_WEAK", "")
    assert walk(stack, victim, key, beyond) == dict.fromkeys(beyond, refusal)
    assert victim.state() == before


def test_a_viewer_can_call_the_rest_and_is_shown_no_value(stack, victim):
    names = [name for name in BY_NAME if LEAST[name] == ROLE_VIEWER]
    answers = walk(stack, victim, victim.tenant.key("viewer"), names)
    refusals = {name for name, (code, _, _) in answers.items() if code != "OK"}
    assert refusals == {"RedeemSignature", "GetKey"}
    assert victim.sandbox.id in answers["GetSandbox"][2]
    assert SECRET_VALUE not in repr(answers)


@pytest.mark.parametrize("role", ["admin", "member"])
def test_another_tenants_key_reaches_nothing(stack, victim, role):
    """The admin is of another organisation, and the member of another project in the same."""
    organisation = victim.ids["organisation"] if role == "member" else None
    own = {"GetOrganisation", "ListProjects"} if organisation else set()
    hidden = set(victim.ids.values()) - {organisation}
    before = victim.state()
    with Tenant(stack, organisation) as stranger:
        key = stranger.key(role)
        # With nothing named, which is before its own log has what it then tries.
        for route in ROUTES:
            if route.verb == "GET" and not route.variables:
                for ask in (over_grpc, over_http):
                    said = ask(stack, route, route.request_type(), key)[2]
                    assert [id for id in hidden if id in said] == [], route.method.name
        answers = walk(stack, victim, key)
    answered = {name for name, (code, _, _) in answers.items() if code not in NOT_THEIRS}
    assert answered == ABOUT_THE_CALLER | own
    # A watch repeats the id that it was given.
    said = repr([answer for name, answer in answers.items() if name != "WatchEvents"])
    assert [id for id in hidden if id in said] == []
    assert victim.state() == before


def test_its_own_key_gets_through_with_the_same_requests_and_each_change_is_audited(stack, victim):
    key = victim.client.keys.create(role="admin")
    names = [name for name in BY_NAME if LEAST[name] < ROLE_OPERATOR and name != "RedeemSignature"]
    # What ends its process or its sandbox comes after what needs them.
    late = ("SandboxService", "Delete", "DeleteSandbox")
    names.sort(key=lambda n: [part in BY_NAME[n].method.full_name for part in reversed(late)])
    answers = {
        name: over_grpc(stack, BY_NAME[name], victim.request(BY_NAME[name]), key.secret)[:2]
        for name in names
    }
    # Only the guest can say these, so the call got that far.
    inside = ("FILE_NOT_FOUND", "WATCH_NOT_FOUND")
    assert {
        n: r for n, (code, r) in answers.items() if code in NOT_THEIRS and r not in inside
    } == {}

    quiet = {
        "CreateWatch",
        "PollWatch",
        "WaitProcess",
        "WriteProcessStdin",
        "ResizeProcessTerminal",
    }
    expected = {
        (name, reason or "OK")
        for name, (_, reason) in answers.items()
        if BY_NAME[name].verb != "GET" and name not in quiet
    }

    def audited():
        return {(r.method, r.outcome) for r in victim.client.audit.list(key=key.id, kinds="call")}

    eventually(lambda: ("DeleteSandbox", "OK") in audited())
    assert audited() == expected
