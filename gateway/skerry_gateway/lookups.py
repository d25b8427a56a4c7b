"""Answers a guest's DNS, whichever resolver it thinks it is asking.

A name that the policy does not allow is answered here, with no query sent. It resolves to the
sinkhole, so that the request which follows gets a page that says how to allow it.
"""

import asyncio
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address

import dns.exception
import dns.message
import dns.opcode
import dns.rdata
import dns.rrset
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType, is_metatype
from dns.rdtypes.IN.A import A

from skerry_common import hostnames
from skerry_common.rules import Rule
from skerry_gateway import limits
from skerry_gateway.addresses import SINKHOLE
from skerry_gateway.dialer import Dialer
from skerry_gateway.refusal import Refusal, UpstreamError
from skerry_gateway.resolver import NoSuchNameError
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.spool import Attempt
from skerry_gateway.streams import SocketStream

PORT = 53

_MAX_QUERY_BYTES = 1232
_MAX_UDP_ANSWER_BYTES = 512
# Short, so that a guest soon sees a change of policy.
_TTL_SECONDS = 5
# dnspython takes cubic time to write a name of many odd labels, so no refusal repeats one.
_MAX_LABELS = 16
_IP_PKTINFO = 8
_PKTINFO = struct.Struct("i4s4s")
# Sandboxes have no IPv6, and HTTPS records would advertise QUIC and hidden server names.
_ALWAYS_EMPTY = (RdataType.AAAA, RdataType.HTTPS, RdataType.SVCB)


class Lookups:
    def __init__(self, sandbox: Sandbox, dialer: Dialer) -> None:
        self._sandbox = sandbox
        self._dialer = dialer
        self._slots = asyncio.Semaphore(limits.MAX_LOOKUPS)

    async def receive(self, sock: socket.socket) -> None:
        """Takes one datagram. While every slot is busy, the kernel drops what does not fit."""
        query, ancillary, _, sender = sock.recvmsg(_MAX_QUERY_BYTES, socket.CMSG_SPACE(12))
        await self._slots.acquire()
        # The reply must come from the address that was asked.
        source = _PKTINFO.pack(0, _PKTINFO.unpack(ancillary[0][2])[2], bytes(4))

        async def reply() -> None:
            if answer := await self._answer(query, _MAX_UDP_ANSWER_BYTES):
                sock.sendmsg([answer], [(socket.IPPROTO_IP, _IP_PKTINFO, source)], 0, sender)

        self._sandbox.share.spawn(reply()).add_done_callback(lambda _: self._slots.release())

    async def serve_tcp(self, guest: SocketStream) -> None:
        data = b""
        while True:
            async with asyncio.timeout(limits.OPENING_SECONDS):
                while len(data) < 2 or len(data) < 2 + int.from_bytes(data[:2]):
                    more = await guest.read()
                    data += more
                    if not more or int.from_bytes(data[:2].ljust(2, b"\0")) > _MAX_QUERY_BYTES:
                        return
            end = 2 + int.from_bytes(data[:2])
            async with self._slots:
                answer = await self._answer(data[2:end], 0xFFFF)
            if not answer:
                return
            await guest.write(len(answer).to_bytes(2) + answer)
            data = data[end:]

    async def _answer(self, wire: bytes, max_bytes: int) -> bytes:
        """Nothing, for what is not a query, or has more than the one question of RFC 9619."""
        if int.from_bytes(wire[4:6]) > 1:
            return b""
        with suppress(dns.exception.DNSException):
            query = dns.message.from_wire(wire, question_only=True)
            response = dns.message.make_response(query, recursion_available=True)
            if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
                response.set_rcode(Rcode.NOTIMP)
            else:
                question = query.question[0]
                code, records = await self._look_up(question)
                response.set_rcode(code)
                if records:
                    response.answer = [
                        dns.rrset.from_rdata_list(question.name, _TTL_SECONDS, records)
                    ]
            if response.rcode() in (Rcode.REFUSED, Rcode.NOTIMP):
                response.question = [q for q in query.question if len(q.name) <= _MAX_LABELS]
            return response.to_wire(max_size=max_bytes, prefer_truncation=True)
        return b""

    async def _look_up(self, question: dns.rrset.RRset) -> tuple[Rcode, list[dns.rdata.Rdata]]:
        kind, sandbox = question.rdtype, self._sandbox
        # A label with a dot or any other odd byte in it comes out escaped, and so as no name.
        text = question.name.to_text(omit_final_dot=True)
        name = hostnames.canonical(text)
        attempt = Attempt("dns", name or text, method=RdataType.to_text(kind))
        try:
            if not name or question.rdclass != RdataClass.IN or is_metatype(kind):
                raise Refusal(403, "it is not a lookup of a host's name")
            rule = sandbox.policy.judge_lookup(name)
            records = await self._resolve(name, kind, rule)
        except UpstreamError as error:
            await sandbox.record_allow(attempt, rule, error.detail)
            return Rcode.NXDOMAIN if isinstance(error, NoSuchNameError) else Rcode.SERVFAIL, []
        except Refusal as refusal:
            await sandbox.record_deny(attempt, refusal)
            if not name or question.rdclass != RdataClass.IN:
                return Rcode.REFUSED, []
            return Rcode.NOERROR, [_a_record(SINKHOLE)] if kind == RdataType.A else []
        await sandbox.record_allow(attempt, rule)
        return Rcode.NOERROR, records

    async def _resolve(self, name: str, kind: RdataType, rule: Rule) -> list[dns.rdata.Rdata]:
        if kind in _ALWAYS_EMPTY:
            return []
        if kind != RdataType.A:
            return (await self._dialer.resolver.records(name, kind))[0]
        addresses = await self._dialer.resolve(self._sandbox, name, None, rule.is_broad)
        self._sandbox.remember(name, addresses)
        return [_a_record(address) for address in addresses]


def _a_record(address: IPv4Address) -> dns.rdata.Rdata:
    return A(RdataClass.IN, RdataType.A, str(address))  # type: ignore[no-untyped-call]
