"""Tenants, made through the public API by the stack's operator."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cached_property

import grpc
import pytest

from skerry import Client, errors
from skerry_common.layout import Layout
from tests.support import world


class Tenant:
    """A new project, in a new organisation unless one is named. A `with` clears it away."""

    def __init__(self, stack, organisation=None, **limits):
        self._stack, name = stack, f"t{secrets.token_hex(4)}"
        self.organisation = None if organisation else stack.client.organisations.create(name)
        self.name = f"{organisation or name}/{name}"
        self.id = stack.client.projects.create(self.name, **limits).id

    def key(self, role="member", **options):
        return self._stack.client.keys.create(project=self.id, role=role, **options).secret

    def client(self, role="member", **options):
        return Client(self._stack.address, self.key(role, **options))

    @cached_property
    def member(self):
        return self.client()

    @property
    def used(self):
        return self._stack.client.projects.get(self.id).used

    def limit(self, **limits):
        return self._stack.client.projects.update(self.id, **limits)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.limit(requests_per_second=None)
        with self.client("admin") as admin:
            for sandbox in admin.list():
                sandbox.delete()
            for kind in (admin.checkpoints, admin.volumes, admin.templates):
                for each in kind.list():
                    kind.delete(each.id)
            for secret in admin.secrets.list():
                if secret.scope == "project":
                    admin.secrets.delete(secret.name)
        self._stack.client.projects.delete(self.id)
        if self.organisation:
            self._stack.client.organisations.delete(self.organisation.id)


@contextmanager
def refused(reason, match=None):
    with pytest.raises(errors.SkerryError, match=match) as caught:
        yield
    assert caught.value.reason == reason, caught.value


@contextmanager
def another_api(stack, home):
    """Yields a second replica's address, and its process. It has the stack's sockets for peers."""
    layout, address = Layout(home), world.free_address()
    layout.socket("api").parent.mkdir(parents=True)
    for peer in ("controller", "credential"):
        layout.socket(peer).parent.symlink_to(stack.layout.socket(peer).parent)
    own = {"HOME": home, "DATABASE_URL": stack.database_url, "API_LISTEN": address}
    own |= {name: world.free_address() for name in ("HTTP_LISTEN", "PREVIEW_LISTEN")}
    env = os.environ | {f"SKERRY_{name}": str(value) for name, value in own.items()}
    argv = [sys.executable, "-m", "skerry_services.api"]
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            options = [("grpc.max_reconnect_backoff_ms", 200)]
            with grpc.insecure_channel(address, options) as channel:
                grpc.channel_ready_future(channel).result(90)
            yield address, process
        finally:
            process.terminate()
            log = process.communicate()[1]
            shutil.rmtree(layout.runtime)
    assert "Traceback" not in log, log
