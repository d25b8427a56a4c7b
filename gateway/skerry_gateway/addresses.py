"""Which addresses the gateway may contact at all, whatever a policy says."""

import errno
import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv4Network

from skerry_guest import wiring

# What a refused name resolves to, so that the request which follows can be told why.
SINKHOLE = IPv4Address(wiring.TRAFFIC.host_address)

# IANA's special-purpose ranges, multicast, and the one cloud metadata address that is in neither.
_NOT_PUBLIC = tuple(
    IPv4Network(text)
    for text in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16"),
        *("198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
        "168.63.129.16/32",
    )
)


def is_on_this_machine(address: IPv4Address) -> bool:
    """Asks the kernel, so an address that was added a moment ago counts. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(address), 0))
            # With ip_nonlocal_bind any address can be bound, but only a local one can be a source.
            probe.connect((str(address), 9))
        except OSError as error:
            return error.errno not in (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EINVAL)
    return True


class Addresses:
    def __init__(
        self,
        internal: Iterable[IPv4Network],
        closed: Iterable[IPv4Network],
        is_own: Callable[[IPv4Address], bool] = is_on_this_machine,
    ) -> None:
        self._internal = tuple(internal)
        self._closed = (*_NOT_PUBLIC, *closed)
        self._is_own = is_own

    def is_public(self, address: IPv4Address) -> bool:
        return not (any(address in each for each in self._closed) or self._is_own(address))

    def is_internal(self, address: IPv4Address) -> bool:
        """Whether the operator has listed it."""
        return address != SINKHOLE and any(address in each for each in self._internal)

    def is_open(self, address: IPv4Address, *, public_only: bool) -> bool:
        return (not public_only and self.is_internal(address)) or self.is_public(address)
