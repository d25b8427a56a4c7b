"""E2B's REST API, with one module for each resource."""

from skerry_services.e2b.control import (
    builds,
    creating,
    lifecycle,
    sandboxes,
    secrets,
    snapshots,
    templates,
    volume_files,
    volumes,
)

ROUTES = [
    route
    for module in (
        creating,
        sandboxes,
        lifecycle,
        snapshots,
        secrets,
        builds,
        templates,
        volumes,
        volume_files,
    )
    for route in module.routes
]
