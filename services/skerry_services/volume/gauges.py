"""How full the pool is. Disks are sparse and share their blocks, so only the node can know."""

from skerry_common import metrics
from skerry_services.volume.pool import Pool


def register(pool: Pool, node: str) -> None:
    attributes = {"skerry.node": node}
    metrics.gauge(
        "skerry.node.disk.capacity",
        "The size of its pool",
        lambda: [(pool.size_mib << 20, attributes)],
        "By",
    )
    metrics.gauge(
        "skerry.node.disk.used",
        "That size, less what can still be written there",
        lambda: [((pool.size_mib - pool.free_mib) << 20, attributes)],
        "By",
    )
