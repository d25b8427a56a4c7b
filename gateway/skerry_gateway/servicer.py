import asyncio

from google.protobuf.empty_pb2 import Empty

from skerry.internal.v1 import gateway_pb2 as pb
from skerry.internal.v1 import gateway_pb2_grpc
from skerry_common.interceptor import Context, ends_with_caller
from skerry_common.tasks import in_background
from skerry_gateway.certificates import Certificates
from skerry_gateway.sandboxes import Sandboxes
from skerry_gateway.spool import Spool

_FLUSH_SECONDS = 2


class GatewayServicer(gateway_pb2_grpc.GatewayServiceServicer):
    def __init__(self, sandboxes: Sandboxes, certificates: Certificates, spool: Spool) -> None:
        self._sandboxes = sandboxes
        self._certificates = certificates
        self._spool = spool

    @ends_with_caller
    async def GetAuthority(self, request: pb.GetAuthorityRequest, context: Context) -> pb.Authority:
        await self._certificates.confirmed.wait()
        return pb.Authority(root=self._certificates.root)

    async def SetEgress(self, request: pb.SetEgressRequest, context: Context) -> Empty:
        self._sandboxes.set_egress(request.sandbox_id, request.egress)
        await self._sandboxes.until_served(request.sandbox_id)
        return Empty()

    async def ExtendNodeLease(self, request: pb.ExtendNodeLeaseRequest, context: Context) -> Empty:
        self._sandboxes.fence.extend(request.end_time)
        return Empty()

    async def DeleteEgress(self, request: pb.DeleteEgressRequest, context: Context) -> Empty:
        self._sandboxes.delete_egress(request.sandbox_id)
        # Whoever deleted the sandbox can then read all that it did. If not, they follow later.
        await asyncio.wait([in_background(self._spool.flush())], timeout=_FLUSH_SECONDS)
        return Empty()
