"""A command's timeout, as the node holds it. The agent keeps the real one, but may be lying."""

import math
import time

from skerry_dataplane.machine import Machine
from skerry_guest.protocol import ProtocolError

# An honest agent may be this late with the exit, in a guest that is short of everything.
GRACE_SECONDS = 60


class Allowance:
    """Counts only time in which the guest ran and the node was waiting for it."""

    def __init__(self, machine: Machine, timeout_seconds: float) -> None:
        self._machine = machine
        self._seconds_left = timeout_seconds + GRACE_SECONDS if timeout_seconds else math.inf
        self.skip()

    def skip(self) -> None:
        """Forgives the time since the last call."""
        self._since = time.monotonic()
        self._freezes = self._machine.freezes if self._machine.thawed.is_set() else None

    def spend(self) -> None:
        """Charges the time since the last call, unless the guest was frozen for some of it."""
        if self._machine.freezes == self._freezes:
            self._seconds_left -= time.monotonic() - self._since
        self.skip()
        if self._seconds_left < 0:
            raise ProtocolError("it did not end the command at its timeout")
