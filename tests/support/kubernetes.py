"""A real kube-apiserver with etcd. It has no kubelet and no controllers, so nothing runs in it."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives.asymmetric import rsa

from skerry_common import certificates
from tests.support import world
from tests.support.waiting import eventually


class Kubernetes:
    def __init__(self, programs, folder):
        self._programs = programs
        path = f"{programs}:{os.defpath}"
        self.env = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(folder / "config")}

    def attempt(self, program, *arguments, stdin=""):
        argv = [self._programs / program, *arguments]
        return subprocess.run(argv, input=stdin, env=self.env, capture_output=True, text=True)

    def run(self, *argv, stdin=""):
        """A warning counts as a failure."""
        result = self.attempt(*argv, stdin=stdin)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def add_namespace(self, name, standard):
        labels = {"pod-security.kubernetes.io/enforce": standard}
        metadata = {"name": name, "labels": labels}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.run("kubectl", "create", "--filename=-", stdin=json.dumps(namespace))

    def get(self, namespace, kinds):
        listed = self.run("kubectl", "get", kinds, "--namespace", namespace, "--output=json")
        return json.loads(listed)["items"]

    def admit_pods(self, namespace, workloads):
        """Asks for the pods that their controllers would, through every admission plugin."""
        pods = [
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": each["metadata"]["name"]},
                "spec": each["spec"]["template"]["spec"],
            }
            for each in workloads
        ]
        return self.attempt(
            *("kubectl", "create", "--namespace", namespace, "--dry-run=server", "--filename=-"),
            stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}),
        )


@contextmanager
def open_kubernetes(programs, folder):
    clients, peers, address = (world.free_address() for _ in range(3))
    token, key = secrets.token_hex(), rsa.generate_private_key(65537, 2048)
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    (folder / "accounts.key").write_text(certificates.private_pem(key))
    cluster = {
        "server": f"https://{address}",
        "certificate-authority": str(folder / "tls/apiserver.crt"),
    }
    configuration = {
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(configuration))
    etcd = (
        *("etcd", "--data-dir=etcd", f"--listen-peer-urls=http://{peers}"),
        *(f"--{name}-client-urls=http://{clients}" for name in ("listen", "advertise")),
    )
    apiserver = (
        *("kube-apiserver", f"--etcd-servers=http://{clients}", "--allow-privileged"),
        *("--bind-address=127.0.0.1", f"--secure-port={address.rpartition(':')[2]}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=tls"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
        *(
            "--service-account-issuer=https://kubernetes.test",
            "--service-cluster-ip-range=10.96.0.0/24",
        ),
        *(f"--service-account-{name}-file=accounts.key" for name in ("key", "signing-key")),
    )
    kubernetes = Kubernetes(programs, folder)
    with ExitStack() as held:
        log, servers = held.enter_context((folder / "log").open("w")), []
        for program, *arguments in (etcd, apiserver):
            argv = [programs / program, *arguments]
            servers.append(held.enter_context(subprocess.Popen(argv, cwd=folder, stderr=log)))
            held.callback(servers[-1].kill)

        def is_ready():
            assert all(each.poll() is None for each in servers), f"one has ended; see {log.name}"
            return kubernetes.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        eventually(is_ready)
        yield kubernetes
