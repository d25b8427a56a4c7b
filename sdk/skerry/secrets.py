"""Secrets, which the gateway adds to a sandbox's requests. A value can be set, and never read."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from skerry._deriving import blocking
from skerry._messages import as_list, build, enum_name, enum_number
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError
from skerry.v1 import secret_pb2

Scope = Literal["organisation", "project", "sandbox"]


class Rate(NamedTuple):
    requests: int
    seconds: int


@dataclass(frozen=True)
class SecretInfo:
    id: str
    name: str
    scope: str
    sandbox: str
    hosts: list[str]
    header: str
    env: str
    rate: Rate | None
    sandbox_rate: Rate | None
    placeholder: str
    version: int
    update_time: datetime

    @classmethod
    def from_message(cls, message: secret_pb2.Secret) -> Self:
        rate, sandbox_rate = (
            Rate(each.requests, each.period.seconds) if each.requests else None
            for each in (message.rate, message.sandbox_rate)
        )
        return cls(
            id=message.id,
            name=message.name,
            scope=enum_name(secret_pb2.Secret.Scope, message.scope),
            sandbox=message.sandbox,
            hosts=list(message.hosts),
            header=message.header,
            env=message.env,
            rate=rate,
            sandbox_rate=sandbox_rate,
            placeholder=message.placeholder,
            version=message.version,
            update_time=message.update_time.ToDatetime(UTC),
        )


class AsyncSecrets:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def set(
        self,
        name: str,
        value: str,
        *,
        hosts: str | Iterable[str] | None = None,
        header: str | None = None,
        env: str | None = None,
        rate: tuple[int, int] | None = None,
        sandbox_rate: tuple[int, int] | None = None,
        scope: Scope | None = None,
        sandbox: str | None = None,
    ) -> SecretInfo:
        """Creates or replaces a secret. With only a name and a value, it rotates one that exists.

        `header` defaults to `Authorization: Bearer {}`. A rate is a number of requests and a number
        of seconds. The scope is the project, unless `scope` or `sandbox` says otherwise.
        """
        secret = build(
            secret_pb2.Secret,
            name=name,
            scope=_scope(scope),
            sandbox=sandbox,
            hosts=as_list(hosts),
            header=header,
            env=env,
            rate=_rate(rate),
            sandbox_rate=_rate(sandbox_rate),
        )
        # protobuf's own complaint about a value of the wrong type would quote it.
        if not isinstance(value, str):
            raise InvalidArgumentError(f"value is {type(value).__name__}; give it as text")
        request = build(
            secret_pb2.SetSecretRequest, secret=secret, value=value, request_id=str(uuid.uuid4())
        )
        return SecretInfo.from_message(await self._transport.call_repeating("SetSecret", request))

    async def get(
        self, secret: str, *, scope: Scope | None = None, sandbox: str | None = None
    ) -> SecretInfo:
        """Finds one by its id or name: the project's, unless `scope` or `sandbox` is given."""
        request = build(
            secret_pb2.GetSecretRequest, secret=secret, scope=_scope(scope), sandbox=sandbox
        )
        return SecretInfo.from_message(await self._transport.call_repeating("GetSecret", request))

    async def list(self) -> list[SecretInfo]:
        """Returns the organisation's, the project's and its sandboxes' secrets, by name."""
        found = await self._transport.pages(
            "ListSecrets", secret_pb2.ListSecretsRequest(), "secrets"
        )
        found.sort(key=lambda secret: (secret.name, secret.scope, secret.sandbox))
        return [SecretInfo.from_message(secret) for secret in found]

    async def delete(
        self, name: str, *, scope: Scope | None = None, sandbox: str | None = None
    ) -> None:
        """Revokes a secret. Within 2 s, the requests that are using it are ended."""
        request = build(
            secret_pb2.DeleteSecretRequest,
            name=name,
            scope=_scope(scope),
            sandbox=sandbox,
            request_id=str(uuid.uuid4()),
        )
        await self._transport.call_repeating("DeleteSecret", request)


class Secrets:
    def __init__(self, inner: AsyncSecrets) -> None:
        self._inner = inner

    set = blocking(AsyncSecrets.set)
    get = blocking(AsyncSecrets.get)
    list = blocking(AsyncSecrets.list)
    delete = blocking(AsyncSecrets.delete)


def _scope(scope: str | None) -> int | None:
    return None if scope is None else enum_number("scope", secret_pb2.Secret.Scope, scope)


def _rate(rate: tuple[int, int] | None) -> object:
    return rate and {"requests": rate[0], "period": {"seconds": rate[1]}}
