"""The two VMM drivers. They share one interface, one guest, and one conformance suite."""

from pathlib import Path

from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_dataplane.vmm.driver import Driver, RateLimits


def create_driver(installation: Installation, settings: Settings) -> Driver:
    limits = RateLimits(
        disk_bytes_per_second=settings.disk_mib_per_second << 20,
        disk_operations_per_second=settings.disk_operations_per_second,
        network_bytes_per_second=settings.network_mib_per_second << 20,
    )
    if installation.vmm == "firecracker":
        from skerry_dataplane.vmm.firecracker import Firecracker

        return Firecracker(Path(installation.firecracker_dir), limits)
    from skerry_dataplane.vmm.qemu import Qemu

    return Qemu(limits)
