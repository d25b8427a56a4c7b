"""What E2B's daemon in the guest serves. Here it is served from outside, by Skerry's own agent."""

from skerry_services.e2b.envd import filesystem, processes, state, transfers, watches

ROUTES = [
    route
    for module in (processes, filesystem, watches, transfers, state)
    for route in module.routes
]
HANDLERS = {getattr(route, "handler", None) for route in ROUTES}
