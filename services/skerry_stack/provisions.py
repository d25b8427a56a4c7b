"""What a service is given before it starts, whether by a supervisor or in a container."""

import json
import os
from collections.abc import Iterable

from skerry_common import files
from skerry_common.settings import Settings
from skerry_stack import postgres, topology
from skerry_stack.topology import Role

# Root's environment may hold anything, so services get only this much of it.
_INHERITED = ("PATH", "LANG", "TZ", "OTEL_", "SSL_CERT_", "GRPC_", "PYTHON", "LD_LIBRARY_PATH")
_NOT_FOR_SERVICES = {"database_url", "debian_mirror", "proxy", "egress_proxy"}


def make_folders(settings: Settings, roles: Iterable[Role], uid_base: int) -> None:
    layout = settings.layout
    files.make_folder(layout.runtime, 0o755)
    files.make_folder(layout.home / "services", 0o755)
    for role in roles:
        uid = role.uid(uid_base)
        files.make_folder(layout.state(role.name), 0o700, uid, uid)
        for endpoint in role.serves:
            group = topology.endpoint_gid(endpoint, uid_base)
            files.make_folder(layout.socket(endpoint).parent, 0o710, uid, group)
        if role.name == "controller" and (objects := settings.objects_folder):
            files.make_folder(objects, 0o700, uid, uid)


def environment(settings: Settings, role: Role) -> dict[str, str]:
    values = settings.model_dump(mode="json", exclude=_NOT_FOR_SERVICES, exclude_none=True)
    inherited: tuple[str, ...] = _INHERITED
    if "postgres" in role.calls:
        values["database_url"] = settings.database_url or postgres.url(settings.layout)
        inherited += ("PG",) if settings.database_url else ()
    if role.name == "controller":
        inherited += ("AWS_",)
    if role.name == "gateway":
        values["egress_proxy"] = settings.egress_proxy or ""
    return {
        # No service forks without exec, and gRPC's handlers for it stall every spawn.
        "GRPC_ENABLE_FORK_SUPPORT": "0",
        "GRPC_VERBOSITY": "ERROR",
        **{name: value for name, value in os.environ.items() if name.startswith(inherited)},
        **{
            f"SKERRY_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in values.items()
        },
        "HOME": str(settings.layout.state(role.name)),
    }
