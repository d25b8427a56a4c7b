"""The one path from recorded intent to the nodes. A create takes it at once, and so does repair."""

import asyncio
import logging

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from skerry.errors import SkerryError, UnavailableError, printable
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1.common_pb2 import Shape
from skerry.internal.v1.gateway_pb2 import Egress
from skerry.v1.sandbox_pb2 import Policy
from skerry_common import headers, telemetry
from skerry_common.tasks import KeyedLock, in_background
from skerry_services.controller import placement, resync
from skerry_services.controller.fleet import Fleet, NodeLostError, Session
from skerry_store import nodes, sandboxes, secrets
from skerry_store.database import Database
from skerry_store.lifecycle import State
from skerry_store.sandboxes import Sandbox

_REPAIR_INTERVAL_SECONDS = 2
_REPAIR_BATCH = 100

_log = logging.getLogger(__name__)
_once_more_if_node_lost = retry(
    retry=retry_if_exception_type(NodeLostError), stop=stop_after_attempt(2), reraise=True
)


class Reconciler:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._fleet = Fleet()
        self._turn = KeyedLock()
        self._node_turn = KeyedLock()

    async def reconcile(self, id: str) -> None:
        """How a create ended is left in its row, so every caller that waited learns the same."""
        async with self._turn(id):
            sandbox = await sandboxes.get(self._database, id)
            if sandbox.state == State.CREATING:
                await self._create(sandbox)
            elif sandbox.state == State.DELETING:
                await self._delete(sandbox)
            elif sandbox.state == State.RUNNING:
                await self._update(sandbox)

    async def repair(self) -> None:
        """Takes up what a crash or an outage left half-done."""
        while True:
            await asyncio.sleep(_REPAIR_INTERVAL_SECONDS)
            try:
                stuck = await sandboxes.unsettled(
                    self._database, _REPAIR_INTERVAL_SECONDS, _REPAIR_BATCH
                )
            except UnavailableError as error:
                _log.warning("%s", error)
                continue
            for id in stuck:
                if not self._turn.is_held(id):
                    in_background(self.reconcile(id))

    async def admit(self, hello: pb.Hello) -> Session:
        """Brings the records in line with a node's hello, before it is given any work."""
        name = hello.node.name
        async with self._node_turn(name):
            # An earlier stream from this node may not have been seen to die yet.
            self._fleet.drop(name)
            session = Session(hello)
            recorded = await sandboxes.on_node(self._database, name)
            differences = resync.compare(recorded, hello.sandboxes)
            for sandbox, failure in differences.died:
                await sandboxes.mark_died(
                    self._database, sandbox.id, name, sandbox.generation, printable(failure)
                )
            for report in hello.sandboxes:
                if not report.failure:
                    session.reserve(report.sandbox_id, report.memory_mib)
            await nodes.mark_connected(self._database, hello.node, hello.dataplane_address)
            self._fleet.add(session)
        for id in differences.stale:
            in_background(_remove_from(session, id))
        _log.info("node %s joined with %d sandboxes", name, len(hello.sandboxes))
        return session

    async def dismiss(self, session: Session) -> None:
        name = session.node.name
        async with self._node_turn(name):
            if self._fleet.get(name) is session:
                _log.warning("node %s left", name)
                self._fleet.drop(name)
                await nodes.mark_disconnected(self._database, name)

    async def note(self, session: Session, report: pb.SandboxReport) -> None:
        if report.failure:
            id, failure = report.sandbox_id, printable(report.failure)
            session.release(id)
            await sandboxes.mark_died(
                self._database, id, session.node.name, report.generation, failure
            )

    async def _create(self, sandbox: Sandbox) -> None:
        try:
            placed = (
                (sandbox.node, sandbox.generation) if sandbox.node else await self._place(sandbox)
            )
            if placed is None:
                return
            await self._start(sandbox, *placed)
        except SkerryError as error:
            await sandboxes.mark_start_failed(self._database, sandbox.id, error)
        else:
            await sandboxes.mark_running(
                self._database, sandbox.id, placed[1], sandbox.egress_version
            )

    async def _place(self, sandbox: Sandbox) -> tuple[str, int] | None:
        """Returns the node and the generation, or nothing if the sandbox was deleted meanwhile."""
        with telemetry.span("place") as span:
            sessions = await self._fleet.sessions()
            name = placement.choose(sandbox.spec, [s.candidate() for s in sessions.values()]).name
            span.set_attribute("skerry.node", name)
            session, generation = sessions[name], None
            # Reserved before anything is awaited, so concurrent creates cannot share the memory.
            session.reserve(sandbox.id, sandbox.spec.memory_mib)
            try:
                generation = await sandboxes.mark_placed(
                    self._database, sandbox.id, name, session.node.vmm
                )
            finally:
                if generation is None:
                    session.release(sandbox.id)
            return None if generation is None else (name, generation)

    @_once_more_if_node_lost
    async def _start(self, sandbox: Sandbox, node: str, generation: int) -> None:
        egress, env = await self._egress_and_env(sandbox, node)
        session, spec = await self._fleet.session(node), sandbox.spec
        start = pb.StartSandbox(
            sandbox_id=sandbox.id,
            generation=generation,
            template=spec.template,
            shape=Shape(vcpus=spec.vcpus, memory_mib=spec.memory_mib),
            disk_mib=spec.disk_mib,
            env=env,
            egress=egress,
        )
        session.reserve(sandbox.id, spec.memory_mib)
        try:
            await session.send(pb.Command(start=start))
        except SkerryError:
            session.release(sandbox.id)
            raise

    @_once_more_if_node_lost
    async def _update(self, sandbox: Sandbox) -> None:
        if sandbox.node and sandbox.applied_egress_version < sandbox.egress_version:
            egress, env = await self._egress_and_env(sandbox, sandbox.node)
            update = pb.UpdateSandbox(sandbox_id=sandbox.id, env=env, egress=egress)
            await (await self._fleet.session(sandbox.node)).send(pb.Command(update=update))
            await sandboxes.mark_egress_applied(self._database, sandbox.id, egress.version)

    async def _egress_and_env(self, sandbox: Sandbox, node: str) -> tuple[Egress, dict[str, str]]:
        """Only the secrets' names go this way. The gateway leases their values for itself."""
        spec, granted = sandbox.spec, []
        # A secret of the sandbox's own is set after its create, and counts as a change.
        if spec.secrets or sandbox.egress_version > 1:
            granted = (await secrets.granted(self._database, node, [sandbox.id])).get(
                sandbox.id, []
            )
        egress = Egress(
            version=sandbox.egress_version,
            policy=Policy(allow=spec.allow, deny=spec.deny),
            secrets=dict.fromkeys([*spec.secrets, *(secret.place.name for secret in granted)]),
        )
        placeholders = {
            secret.binding.env: headers.placeholder(secret.place.name)
            for secret in reversed(granted)
            if secret.binding.env
        }
        return egress, placeholders | spec.env

    @_once_more_if_node_lost
    async def _delete(self, sandbox: Sandbox) -> None:
        if sandbox.node:
            await _remove_from(await self._fleet.session(sandbox.node), sandbox.id)
        await sandboxes.mark_deleted(self._database, sandbox.id)


async def _remove_from(session: Session, id: str) -> None:
    await session.send(pb.Command(remove=pb.RemoveSandbox(sandbox_id=id)))
    session.release(id)
