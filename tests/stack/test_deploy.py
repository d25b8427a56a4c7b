"""What can be known of deploy/ without a container. tests/compose runs the real thing."""

import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from skerry_common.settings import SERVICES, Settings
from skerry_stack import topology
from tests.support import languages
from tests.support.assets import ROOT
from tests.support.kubernetes import open_kubernetes
from tests.support.manual import Reader, example
from tests.support.stack import SKERRY

CHART, EXAMPLES = ROOT / "deploy/helm/skerry", ROOT / "deploy/helm/examples"
UNIT = ROOT / "deploy/systemd/skerry.service"
PASSWORDS = {
    name: f"{name}-value" for name in ("POSTGRES_PASSWORD", "S3_SECRET_KEY", "GRAFANA_PASSWORD")
}
SECRETS = {
    "api": {"api-token", "api-key"},
    "controller": {"controller-token"},
    "credential": {"master-key", "authority"},
    "node": {"node-token"},
}


@pytest.fixture(scope="module")
def deploy_tools():
    return languages.deploy_tools()


@pytest.fixture(scope="module")
def kubernetes(deploy_tools, tmp_path_factory):
    with open_kubernetes(deploy_tools, tmp_path_factory.mktemp("kubernetes")) as kubernetes:
        yield kubernetes


def settings_from(variables):
    """As a service would read them, but a name that is no setting's is an error."""
    ours = {name: value for name, value in variables.items() if name.startswith("SKERRY_")}
    return Settings(**{name.removeprefix("SKERRY_").lower(): ours[name] for name in ours})


def compose_config(deploy_tools, variables):
    argv = [deploy_tools / "docker-compose", "--env-file=/dev/null", "--file=docker-compose.yml"]
    argv += ["config", "--format=json"]
    return subprocess.run(argv, cwd=ROOT, env=variables, capture_output=True, text=True)


def test_compose_gives_each_service_a_container_with_only_what_is_its_own(deploy_tools):
    result = compose_config(deploy_tools, PASSWORDS)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    others = {"node", "postgres", "s3", "jaeger", "prometheus", "grafana"}
    assert set(services) == {*SERVICES, *others}
    for name, service in services.items():
        assert (service["cap_drop"], service["read_only"]) == (["ALL"], True)
        assert not service.get("privileged")
        assert service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert {each["source"] for each in service.get("secrets", ())} == SECRETS.get(name, set())
        for volume in service.get("volumes", ()):
            source = Path(volume["source"])
            assert source.is_file() or not source.is_relative_to(ROOT)
    scraped = (ROOT / "deploy/compose/prometheus.yml").read_text()
    for name in SERVICES:
        port = settings_from(services[name]["environment"]).metrics_address(name).split(":")[1]
        assert services[name]["command"] == ["serve", name]
        assert services[name]["healthcheck"]["test"][-1].endswith(f":{port}/readyz")
        assert f"- {name}:{port}\n" in scraped
    for name in ("node", *(role.name for role in topology.NODE)):
        assert "storage" not in services[name]["networks"]
        assert not any(password in json.dumps(services[name]) for password in PASSWORDS.values())


@pytest.mark.parametrize("name", PASSWORDS)
def test_compose_has_no_default_password(deploy_tools, name):
    result = compose_config(deploy_tools, PASSWORDS | {name: ""})
    assert result.returncode != 0
    assert re.search(f"{name}.*run deploy/compose/init", result.stderr)


@pytest.mark.parametrize("example", sorted(each.name for each in EXAMPLES.iterdir()))
def test_kubernetes_takes_the_chart_and_admits_its_pods(kubernetes, example):
    kubernetes.add_namespace(example, "privileged")
    release = (
        "skerry",
        CHART,
        "--namespace",
        example,
        "--values",
        EXAMPLES / example / "values.yaml",
    )
    apply = ("kubectl", "apply", "--namespace", example, "--server-side", "--validate=strict")
    manifests = kubernetes.run("helm", "template", *release)
    kubernetes.run(*apply, "--dry-run=server", "--filename=-", stdin=manifests)
    kubernetes.run("helm", "install", *release)
    for storage in (EXAMPLES / example).glob("storage.yaml"):
        kubernetes.run(*apply, "--dry-run=server", "--filename", storage)

    *control, node = workloads = kubernetes.get(example, "deployments,daemonsets")
    admitted = kubernetes.admit_pods(example, workloads)
    assert (admitted.returncode, admitted.stderr) == (0, "")
    # The control side also meets the strictest of the Pod Security Standards.
    standard = "pod-security.kubernetes.io/enforce=restricted"
    kubernetes.run("kubectl", "label", "--overwrite", "namespace", example, standard)
    assert kubernetes.admit_pods(example, control).returncode == 0
    assert "violates PodSecurity" in kubernetes.admit_pods(example, [node]).stderr

    pods = [each["spec"]["template"] for each in workloads]
    for each in kubernetes.get(example, "services,poddisruptionbudgets"):
        selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
        (pod,) = (pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items())
        ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
        assert {port["targetPort"] for port in each["spec"].get("ports", ())} <= ports
    names = [name for pod in pods for name in check_containers(pod["spec"])]
    assert sorted(names) == sorted([*SERVICES, "node", "leave"])


def test_the_manuals_commands_give_the_chart_what_it_refers_to(kubernetes, tmp_path):
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}}
    kubernetes.run("kubectl", "create", "--filename=-", stdin=json.dumps(node))
    filled_in = example("deploy.md", "kubectl taint").changing(" NAME ", " worker ")
    for namespace, commands in (
        ("skerry", filled_in.changing("BUCKET/PREFIX", "skerry/objects")),
        ("default", example("deploy.md", "kind create").without("kind ")),
    ):
        (folder := tmp_path / namespace).mkdir()
        (folder / "deploy").symlink_to(ROOT / "deploy")
        Reader(folder, kubernetes.env).runs(commands.text)
        workloads = kubernetes.get(namespace, "deployments,daemonsets")
        named = r'"(?:secretName|secret\w*Ref": [^}]*"name)": "(.*?)"'
        needed = set(re.findall(named, json.dumps(workloads)))
        made = {each["metadata"]["name"] for each in kubernetes.get(namespace, "secrets")}
        assert {"skerry-cluster", "skerry-database"} <= needed <= made


def check_containers(pod):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        name = container["name"]
        settings = settings_from(
            {
                each["name"]: each["value"].replace("$(POD_IP)", "10.0.0.1")
                for each in container["env"]
                if "value" in each
            }
        )
        mounted = [volumes[mount["name"]] for mount in container["volumeMounts"]]
        given = {
            item["key"] for each in mounted for item in each.get("secret", {}).get("items", ())
        }
        assert given == SECRETS.get(name, set())
        if name in SERVICES:
            ports = {port["name"]: port["containerPort"] for port in container["ports"]}
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                port = ports[container[probe]["httpGet"]["port"]]
                assert settings.metrics_address(name) == f"0.0.0.0:{port}"
        yield name


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("image.repository=", "repository"),
        ("objectStore.url=/var/objects", "url"),
        ("api.replica=3", "replica"),
        ("node.home=/", "home"),
        ("settings.metrics_listen=0.0.0.0:9000", "set by the chart"),
        ("settings.database_url=postgresql://db", "set by the chart"),
    ],
)
def test_the_chart_names_a_mistake_in_its_values(kubernetes, change, complaint):
    values = ("--values", EXAMPLES / "kind/values.yaml", "--set", change)
    result = kubernetes.attempt("helm", "template", CHART, *values)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_settings_of_every_type_reach_a_container_unchanged(kubernetes):
    wanted = {
        "audit_max_records": 2_000_000,
        "egress_resolver": ["10.0.0.53", "10.0.0.54"],
        "egress_profiles": {"ours": ["*.example.com"]},
        "egress_proxy": 'http://user:a"b$(POD_IP)$$@proxy.example.com',
    }
    values = ("--values", EXAMPLES / "kind/values.yaml", "--values=-")
    manifests = kubernetes.run(
        "helm", "template", CHART, *values, stdin=json.dumps({"settings": wanted})
    )
    create = ("kubectl", "create", "--dry-run=client", "--filename=-")
    path = "--output=jsonpath={.spec.template.spec.containers[?(@.name=='leave')].env}"
    variables = json.loads(kubernetes.run(*create, path, stdin=manifests))
    with pytest.MonkeyPatch.context() as patch:
        for each in variables:
            if each["name"].removeprefix("SKERRY_").lower() in wanted:
                # As the kubelet expands it.
                patch.setenv(each["name"], re.sub(r"\$(\$)|\$\(\w+\)", r"\1", each["value"]))
        assert Settings().model_dump(include=set(wanted)) == wanted


def test_every_variable_that_is_named_is_a_setting():
    paths = [ROOT / "docker-compose.yml", ROOT / "docs/deploy.md", *ROOT.glob("deploy/**/*")]
    text = "".join(p.read_text() for p in paths if p.is_file() and "secrets" not in p.parts[-3:])
    named = {name.lower() for name in re.findall(r"\bSKERRY_(\w+)", text)}
    # Those two are a client's.
    assert named - set(Settings.model_fields) == {"url", "api_key"}


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    assert shutil.which("systemd-analyze"), (
        "run the tests with sudo scripts/test, which installs it"
    )
    copy = tmp_path / UNIT.name
    copy.write_text(UNIT.read_text().replace("/usr/local/bin/skerry", str(SKERRY)))
    verify = ("systemd-analyze", "verify", "--recursive-errors=no", copy)
    result = subprocess.run(verify, capture_output=True, text=True)
    assert result.returncode == 0
    assert UNIT.name not in result.stderr


def test_the_units_command_says_when_it_is_ready_and_stops_on_sigterm(new_stack, tmp_path):
    _, *arguments = shlex.split(re.search(r"^ExecStart=(.*)", UNIT.read_text(), re.MULTILINE)[1])
    stack = new_stack()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}")
        systemd.settimeout(120)
        stack.env["NOTIFY_SOCKET"] = f"@{tmp_path.name}"
        with stack.spawn(*arguments, "--no-node") as supervisor:
            try:
                assert systemd.recv(100) == b"READY=1"
                assert stack.json("ls") == []
            finally:
                supervisor.send_signal(signal.SIGTERM)
    # Restart=on-failure must not undo a stop.
    assert supervisor.returncode == 0
