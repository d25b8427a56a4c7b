"""Has a guest mount the volumes that its drives hold."""

import logging
from collections.abc import Sequence
from pathlib import Path

from skerry.errors import FailedPreconditionError
from skerry.internal.v1.common_pb2 import Mount
from skerry_common.layout import VOLUMES
from skerry_dataplane.calls import REFUSALS, tell
from skerry_dataplane.machine import Machine
from skerry_guest.protocol import Frame

REFUSALS.update(MOUNT_FAILED=FailedPreconditionError)

_log = logging.getLogger(__name__)


async def mount(machine: Machine, live: Path, mounts: Sequence[Mount]) -> None:
    for each in mounts:
        drive = VOLUMES[each.slot]
        size_bytes = (live / drive).stat().st_size
        await machine.driver.announce_size(machine.jail, drive, size_bytes)
        fields = {name: getattr(each, name) for name in ("slot", "path", "read_only", "is_blank")}
        try:
            await tell(machine, Frame({"call": "mount", "size_bytes": size_bytes, **fields}))
        except FailedPreconditionError as error:
            # A reboot is how files are rescued, so a volume that was damaged must not stop one.
            if each.is_new:
                raise
            _log.warning("machine %s boots without a volume: %s", machine.id, error)
