"""Egress and secrets as a user meets them, in a real guest. The Firecracker tier runs some."""

import subprocess
import uuid

import pytest

from skerry_guest import wiring
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def token(stack):
    value = f"tok-{uuid.uuid4().hex}"
    options = ("--host", "api.test", "--header", "Authorization: Bearer {}", "--env", "API_TOKEN")
    stack.ok("secret", "set", "token", *options, stdin=f"{value}\n".encode())
    yield value
    stack.ok("secret", "rm", "token")


@pytest.fixture(scope="module")
def agent(stack, token):
    with stack.client.create(allow=["api.test", "@forge"], secrets=["token"]) as sandbox:
        yield sandbox


def test_one_command_reaches_a_server_with_the_secret_attached(stack, internet, token):
    line = ("run", "--allow", "api.test", "--secret", "token", "--", "curl", "https://api.test/")
    assert stack.ok(*line) == "hello from api.test\n"
    assert internet.site.last("/").headers["authorization"] == f"Bearer {token}"


async def test_the_secret_is_nowhere_in_the_guests_memory_or_disk(
    agent, token, internet, find_in_vm
):
    """The guest asks for it to be echoed, and saves the answers. The marker shows that the search
    would have found it.
    """
    result = agent.run(
        'curl -si -H "Authorization: Bearer $API_TOKEN" "https://api.test/echo?"{a,coding=gzip,drip=1}'
        ' -H "X-Marker: $(echo seen-by-the-guest | rev)" | tee /root/answers; echo $API_TOKEN; sync'
    )
    assert internet.site.last("/echo?drip=1").headers["authorization"] == f"Bearer {token}"
    assert result.stdout.count(f"Bearer {'*' * len(token)}") == 6
    assert result.stdout.endswith("skerry-placeholder-token\n")
    assert await find_in_vm(agent.id, "seen-by-the-guest"[::-1]) == {"memory", "disk"}
    assert await find_in_vm(agent.id, token) == set()


@pytest.mark.parametrize(
    "command",
    [
        "python3 -c 'import urllib.request as u; print(u.urlopen(\"https://api.test/\").read())'",
        'node -e \'require("https").get("https://api.test/", r => r.pipe(process.stdout))\'',
        "sudo -u user curl -sS https://api.test/",
    ],
    ids=["python", "node", "curl under sudo"],
)
def test_the_guests_tools_trust_the_gateway_with_no_set_up(agent, command):
    result = agent.run(command)
    assert "hello from api.test" in result.stdout, result.stderr


def test_pip_installs_through_it(agent):
    result = agent.run("pip install -q --index-url https://api.test/simple tiny && python -m tiny")
    assert result.stdout == "tiny\n", result.stderr


def test_git_clones_and_pushes_with_a_password_that_it_never_sees(stack, internet, agent):
    name, password = uuid.uuid4().hex, uuid.uuid4().hex
    git = ("git", "-C", internet.repositories)
    subprocess.run([*git, "init", "--quiet", "--bare", "--initial-branch=main", name], check=True)
    internet.site.git_login = f"agent:{password}"
    options = ("--host", "git.test/git", "--basic", "agent", "--sandbox", agent.id)
    stack.ok("secret", "set", "forge", *options, stdin=password.encode())
    result = agent.run(
        f"git clone -q https://git.test/git/{name} work && cd work && git -c user.name=a"
        " -c user.email=a@example.com commit -q --allow-empty -m pushed"
        " && git push -q origin HEAD:main"
    )
    assert result.exit_code == 0, result.stderr
    assert subprocess.check_output([*git, "--git-dir", name, "log", "--format=%s"]) == b"pushed\n"


def test_a_failed_run_lists_what_was_refused(stack):
    line = "curl -s http://blocked.test/; getent hosts db.test >/dev/null; exit 3"
    result = stack.skerry("run", "--allow", "api.test", "--shell", line)
    assert result.returncode == 3
    assert result.stdout.decode().splitlines() == [
        "Skerry refused a request to blocked.test: no rule allows it.",
        "To allow it, add the rule: --allow blocked.test",
    ]
    assert result.stderr.decode().splitlines() == [
        f"skerry: refused {name}: no rule allows it; try --allow {name}"
        for name in ("blocked.test", "db.test")
    ]


def test_udp_and_ipv6_fail_at_once(agent, internet):
    """A timeout would end in another message."""
    result = agent.run(
        "exec 3<>/dev/udp/api.test/443; echo >&3; read -r <&3; exec 4<>/dev/tcp/fd00::1/443",
        timeout=60,
    )
    assert "Connection refused" in result.stderr
    assert "Network is unreachable" in result.stderr
    assert agent.run("getent ahosts api.test | cut -d' ' -f1 | sort -u").stdout == "11.0.0.10\n"


def test_a_policy_is_replaced_while_the_sandbox_runs(stack, agent, internet):
    fetch = "curl -s -o /dev/null -w '%{http_code}' http://other.test/"
    stream = agent.start("exec curl -sN http://api.test/events")
    assert next(stream.output()).data == b"data: first\n\n"
    assert agent.run(fetch).stdout == "403"
    before = agent.info.allow
    try:
        assert stack.ok("policy", agent.id, "--allow", "Other.Test") == "allow  other.test\n"
        assert stream.communicate().exit_code == 56
        assert agent.run(fetch).stdout == "200"
    finally:
        agent.set_policy(before)
    assert before == ["api.test", "git.test", "GET files.test/releases"]
    assert wiring.TRAFFIC.host_address in agent.run("getent hosts other.test").stdout
    eventually(lambda: "GET api.test:80/events" in stack.ok("audit", agent.id, "--kind", "allow"))
