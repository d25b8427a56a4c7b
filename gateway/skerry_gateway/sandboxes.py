"""The node's sandboxes: policies from the vm service, joined by id to listeners from the network's.

Policies are kept on disk, so a gateway that restarts needs nobody's help to enforce them again.
"""

import asyncio
import base64
import logging
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from ipaddress import IPv4Network
from pathlib import Path

from google.protobuf.message import DecodeError

from skerry.errors import DataLossError, InvalidArgumentError
from skerry.internal.v1.gateway_pb2 import Egress
from skerry.v1 import project_pb2, sandbox_pb2
from skerry_common import files, formats, ids, rules
from skerry_gateway.capped import Capped
from skerry_gateway.connection import Commons
from skerry_gateway.doors import Doors
from skerry_gateway.fence import Fence, Fenced
from skerry_gateway.header_rules import HeaderRules
from skerry_gateway.policy import Policy
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.spool import Spool

_HANDOVER_SECONDS = 10

_log = logging.getLogger(__name__)


class Sandboxes:
    def __init__(
        self, by_id: dict[str, Sandbox], folder: Path, commons: Commons, spool: Spool, fence: Fence
    ) -> None:
        self._by_id = by_id
        self._folder = folder
        self._commons = commons
        self._spool = spool
        self._doors: dict[str, Doors] = {}
        self._arrival = asyncio.Event()
        self.fence, fence.on_change = fence, self._follow_fence
        self._behind_fence: dict[str, Egress] = {}
        folder.mkdir(exist_ok=True)
        for path in folder.glob("[!.]*"):
            try:
                self._enforce(path.name, read_policy(path))
            except (DataLossError, DecodeError, InvalidArgumentError, KeyError, ValueError):
                _log.warning("the policy of %s is damaged, so it may reach nothing", path.name)

    def set_egress(self, id: str, egress: Egress) -> None:
        known = self._by_id.get(ids.checked(id))
        if known is None or egress.version > known.version:
            try:
                write_policy(self._folder / id, egress)
                self._enforce(id, egress)
            except (OSError, InvalidArgumentError, ValueError):
                # The old policy may allow what the new one does not, so the sandbox gets none.
                self.delete_egress(id)
                raise

    async def until_served(self, id: str) -> None:
        """If the listeners are late, the guest is refused until they come, which harms nothing."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANDOVER_SECONDS):
                while id not in self._doors:
                    self._arrival.clear()
                    await self._arrival.wait()

    def delete_egress(self, id: str) -> None:
        self._behind_fence.pop(id, None)
        if sandbox := self._by_id.pop(id, None):
            sandbox.share.end()
        (self._folder / ids.checked(id)).unlink(missing_ok=True)

    def open_doors(self, id: str, tcp: socket.socket, udp: socket.socket) -> None:
        self.close_doors(id)
        self._doors[id] = Doors(tcp, udp)
        self._arrival.set()
        self._attend(id)

    def close_doors(self, id: str) -> None:
        if doors := self._doors.pop(id, None):
            doors.close()

    def close_doors_except(self, kept: Collection[str]) -> None:
        for id in self._doors.keys() - kept:
            self.close_doors(id)

    def _enforce(self, id: str, egress: Egress) -> None:
        own, ceiling = _parse(egress.policy), _parse(egress.ceiling)
        policy = Capped(*own, *ceiling) if egress.HasField("ceiling") else Policy(*own)
        internal_ranges = tuple(map(IPv4Network, egress.internal_ranges))
        if egress.needs_lease:
            self._behind_fence[id] = egress
            policy = Fenced() if self.fence.is_closed else policy
        header_rules = HeaderRules(egress.policy.headers)
        sandbox = self._by_id.get(id) or self._by_id.setdefault(id, Sandbox(id, self._spool))
        sandbox.version, sandbox.policy = egress.version, policy
        sandbox.internal_ranges = internal_ranges
        sandbox.header_rules, sandbox.resets_refused = header_rules, egress.policy.reset_refused
        sandbox.wallet.attach(egress.secrets, header_rules.bindings)
        sandbox.review()
        if egress.secrets:
            self._commons.leases.renew_soon()
        self._attend(id)

    def _follow_fence(self) -> None:
        for id, egress in self._behind_fence.items():
            self._enforce(id, egress)

    def _attend(self, id: str) -> None:
        if id in self._doors and id in self._by_id:
            self._doors[id].attend(self._commons, self._by_id[id])


def read_policy(path: Path) -> Egress:
    saved = formats.EGRESS_POLICY.loads(path.read_bytes(), path)
    return Egress.FromString(base64.b64decode(saved["egress"]))


def write_policy(path: Path, egress: Egress) -> None:
    """Protobuf alone would let an older gateway pass over a restriction that it does not know."""
    saved = {"egress": base64.b64encode(egress.SerializeToString()).decode()}
    files.write_atomically(path, formats.EGRESS_POLICY.dumps(saved))


def _parse(
    lists: sandbox_pb2.Policy | project_pb2.Rules,
) -> tuple[Sequence[rules.Rule], Sequence[rules.Rule]]:
    return rules.parse(lists.allow, rules.Use.ALLOW), rules.parse(lists.deny, rules.Use.DENY)
