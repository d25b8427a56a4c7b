"""The examples of the README and docs/, from their own text, as a reader would try them."""

import json
import shlex
import urllib.request

import pytest

from tests.support import world
from tests.support.database import given_database
from tests.support.internet import SHARED
from tests.support.manual import Reader, example
from tests.support.stack import Stack
from tests.support.tenants import Tenant
from tests.support.waiting import eventually

CLIENT = "import sys, urllib.request, skerry; client = skerry.Client()"
DEMO = f"{CLIENT}; sandbox = client.get('demo')"
WEB_APP = {
    "main.py": "print('from main')",
    "Dockerfile": "FROM base\nWORKDIR /app\nCOPY . .\n",
    "package.json": json.dumps({"scripts": {"dev": "python3 -m http.server 3000"}}),
}
# The tests' world has no public registry. `base` has Python too.
PUBLIC_IMAGE = "--image python:3.12"


@pytest.fixture
def tenant(stack):
    """So that the examples' names are free, and what they leave is cleared away."""
    with Tenant(stack) as tenant:
        yield tenant


@pytest.fixture
def reader(stack, tenant, tmp_path):
    return Reader(tmp_path, stack.env | {"SKERRY_API_KEY": tenant.key()})


@pytest.fixture
def demo(tenant):
    return tenant.member.create(name="demo")


@pytest.fixture
def github(internet, reader, monkeypatch):
    """The tests' own site answers at that name. Returns the header of its last request."""
    monkeypatch.setitem(internet.names, "api.github.com", SHARED)
    reader.saves({"token.txt": "the-readers-token\n"})
    return lambda: internet.site.last("/user").headers["authorization"]


def test_the_first_commands_and_programs(reader):
    first = example("README.md", "quickstart").without("sudo scripts/quickstart")
    assert reader.types(first) == ["42\n"]
    assert reader.runs_python(example("README.md", "from skerry")).strip() == "42"
    assert reader.runs_python(example("api.md", "GREETING")) == "stdout b'hello world\\n'\n"


@pytest.mark.long
def test_the_readmes_sandbox_that_stays(reader, tenant):
    _, git, _, forks, *_ = reader.types(example("README.md", "--name work"))
    assert git.startswith("git version")
    assert {each.id for each in tenant.member.list()} == set(forks.split())
    assert len(forks.split()) == 3


@pytest.mark.long
def test_lifecycle(reader, tenant):
    work = tenant.member.create(name="work", memory_mib=256)
    assert len(reader.types(example("lifecycle.md", "rollback"))[2].split()) == 5
    assert work.refresh().state == "suspended"
    _, cold, listed, *_ = reader.types(example("lifecycle.md", "--from before"))
    assert tenant.member.get(cold.strip()).info.memory_mib == 2048
    assert "before" in listed
    assert work.refresh().schedule.disk_every == 300


@pytest.mark.long
def test_the_readmes_template_and_volume(stack, reader):
    reader.saves(WEB_APP)
    commands = example("README.md", "template build").changing(PUBLIC_IMAGE, "")
    ran, *_, shell, link = reader.types(commands, stdin="curl -s localhost:3000/main.py\n")
    assert (ran, shell) == ("from main\n", WEB_APP["main.py"])
    assert "skerry_token=" in link


@pytest.mark.long
def test_templates(reader, tenant):
    reader.saves(WEB_APP)
    commands = example("templates.md", "template build").changing(PUBLIC_IMAGE, "")
    served = tenant.member.get(reader.types(commands)[-1].strip())
    assert served.run("curl -s localhost:3000/main.py").stdout == WEB_APP["main.py"]
    version = served.info.template_version
    tagging = example("templates.md", "template tag").changing("tpl-...", version)
    assert all(version in shown for shown in reader.types(tagging)[:2])
    reader.runs_python(example("templates.md", "client.templates"), CLIENT)
    assert [each.info.template.partition(":")[0] for each in tenant.member.list()] == ["web"] * 2


def test_volumes(reader, tenant):
    assert "UTC" in reader.types(example("volumes.md", "volume create"))[2]
    reader.runs_python(example("volumes.md", "client.volumes"), CLIENT)
    assert tenant.member.volumes.get("results").size_mib == 1024


@pytest.mark.long
def test_secrets_and_audit(reader, tenant, github):
    for commands in (example("README.md", "token.txt"), example("egress.md", "token.txt")):
        assert reader.types(commands)[1] == "hello from api.github.com\n"
        assert github() == "Bearer the-readers-token"
    reader.types(example("egress.md", "openai"), stdin="another-value\n")
    assert tenant.member.secrets.get("openai").version == 2

    tenant.member.create(name="work").run("curl -s http://closed.test/")
    eventually(lambda: tenant.member.audit.list(sandbox="work", kinds="deny"))
    following = {"endless": "--follow", "until": lambda screen: '"secret_use"' in screen}
    assert "closed.test" in reader.types(example("egress.md", "--follow"), **following)[0]


def test_files(reader, demo):
    script = "#!/bin/sh\necho $COLOUR\n"
    reader.saves({"repo/dist/a": "", "repo/report.html": "", ".env": "COLOUR=red\n"})
    reader.saves({"test.sh": script, "out/earlier": ""})
    assert reader.types(example("files.md", "skerry cp"))[-1] == "red\n"
    assert {"a", "report.html"} <= {path.name for path in reader.folder.glob("out/**/*")}
    assert demo.files.read("greeting.txt") == b"hello\n"
    reader.runs_python(example("files.md", "files.watch"))


@pytest.mark.long
def test_processes(reader, demo):
    def has_logged_a_request(screen):
        demo.run("curl -s localhost:8000")
        return "GET /" in screen

    commands = example("processes.md", "--detach")
    printed = reader.types(commands, "whoami\n", "--follow", has_logged_a_request)
    assert ("web" in printed[1], printed[-1]) == (True, "root\n")
    demo.files.write("build.sh", "#!/bin/sh\necho built\n", mode=0o755)
    printed = reader.runs_python(example("processes.md", "on_gap"), DEMO)
    assert printed == "0 stdout b'built\\n'\n0\n"


@pytest.mark.long
def test_ports(reader, demo):
    demo.start("python3 -m http.server 8000 & python3 -m http.server 3000")
    eventually(lambda: demo.run("curl -s localhost:8000 && curl -s localhost:3000").exit_code == 0)

    def forwards_a_request(screen):
        return screen.count("\n") == 3 and urllib.request.urlopen("http://127.0.0.1:8080").read()

    commands = example("ports.md", "port-forward")
    reader.types(commands, endless="port-forward", until=forwards_a_request)
    reader.runs_python(example("ports.md", "ports.forward"), DEMO)

    earlier = demo.ports.preview(3000)
    commands = example("ports.md", "--revoke").changing("--revoke prv-…", f"--revoke {earlier.id}")
    link = reader.types(commands)[0]
    reader.runs_python(example("ports.md", "ports.revoke"), DEMO)
    (left,) = demo.ports.previews()
    assert link.startswith(left.origin)


def test_mcp(reader, tenant):
    server = json.loads(example("mcp.md", "mcpServers").changing("/src/app", ".").text)
    server = server["mcpServers"]["skerry"]
    tenant.member.secrets.set("github", "a-token", hosts="api.github.com")
    reader.runs(shlex.join([server["command"], *server["args"]]))
    assert [event.state for event in tenant.member.events.list()].count("running") == 1


def test_e2b(reader, tenant):
    def run(code):
        setup = example("e2b.md", "skerry env").text
        return reader.runs(f"{setup}python -c {shlex.quote(code)}")

    assert run(example("e2b.md", "from e2b import").text).strip() == "42"
    given = "from e2b import Sandbox, Secret; token = 'a-token'\n"
    run(given + example("e2b.md", "Secret.create").text)
    assert [each.info.secrets for each in tenant.member.list()] == [["github"]]


def test_tenants(stack, tmp_path):
    operator, client = Reader(tmp_path, stack.env), stack.client

    def remove():
        client.projects.delete("acme/agents")
        client.organisations.delete("acme")

    operator.types(example("tenants.md", "org create"))
    (key,) = client.keys.list(project="acme/agents")
    with client.create(name="work"):
        eventually(lambda: client.audit.list(sandbox="work", kinds="call"))
        commands = example("tenants.md", "skerry audit").changing("key-...", key.id)
        assert "CreateSandbox" in operator.types(commands)[0]
    remove()
    operator.runs_python(example("tenants.md", "import Client"), f"url = {stack.address!r}")
    assert client.projects.get("acme/agents").quota.vcpus == 100
    remove()


@pytest.mark.long
def test_an_operator_watches_a_stack_and_adds_and_drains_a_node(new_stack, tmp_path):
    control = new_stack(controller_listen=world.free_address())
    node = new_stack("node", dataplane_listen=world.free_address(), node_name="worker-1")
    operator, on_the_node = Reader(tmp_path, control.env), Reader(tmp_path, node.env)
    assert 'outcome="warm"' in operator.types(example("observability.md", "curl"))[1]

    operator.types(example("install.md", "node token"))
    on_the_node.types(example("install.md", "--join"))
    eventually(lambda: control.client.nodes.get("worker-1").connected)
    operator.types(example("operations.md", "node drain"))
    assert not control.client.nodes.get("worker-1").draining

    control.complaint("get", "missing")
    lines = map(json.loads, (control.layout.logs / "api.log").read_text().splitlines())
    trace_id = next(line["trace_id"] for line in lines if "missing" in line["message"])
    search = example("observability.md", "TRACE_ID").changing("TRACE_ID", trace_id)
    assert operator.types(search.changing("/var/lib/skerry", control.home))[0].startswith("api: ")


@pytest.mark.long
def test_an_operator_backs_a_stack_up_and_restores_it_elsewhere(new_stack, tmp_path):
    commands = example("operations.md", "skerry restore").changing("/backups", tmp_path)
    first, second = new_stack(), Stack(tmp_path / "second")
    Reader(tmp_path, first.env).types(example("observability.md", "OTEL_EXPORTER_OTLP_ENDPOINT"))
    first.client.organisations.create("kept")
    first.configure(database_url=first.database_url)
    Reader(tmp_path, first.env).types(commands.without("skerry restore"))
    with given_database() as url:
        second.configure(database_url=url)
        Reader(tmp_path, second.env).types(commands.without("skerry backup"))
        assert "kept" in second.sql("SELECT name FROM organisations")
