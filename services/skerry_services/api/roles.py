"""Which key may call which method. Each method states its least role beside its route."""

from typing import Any

from google.protobuf.descriptor import MethodDescriptor

from skerry._messages import enum_name
from skerry._services import METHODS
from skerry.errors import PermissionDeniedError
from skerry.v1 import role_pb2
from skerry.v1.role_pb2 import Role


def _least_role(method: MethodDescriptor) -> int:
    options: Any = method.GetOptions()
    return int(options.Extensions[role_pb2.role])


LEAST = {name: _least_role(method) for name, method in METHODS.items()}


def check_method(held: int, method: str) -> None:
    if not (least := LEAST.get(method)):
        raise PermissionDeniedError(
            f"{method} states no role, so no key may call it; it needs `option (role)`", "NO_ROLE"
        )
    check(held, least, method)


def check(held: int, least: int, what: str) -> None:
    if held < least:
        raise PermissionDeniedError(
            f"{what} needs a key with the role {enum_name(Role, least)}, and this one has "
            f"{enum_name(Role, held)}",
            "ROLE_TOO_WEAK",
        )
