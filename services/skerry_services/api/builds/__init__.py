"""Builds: from an image or a template, and a Dockerfile, to a template's version.

A build is a client of the public API. It runs each step in a sandbox and takes a checkpoint after
it, so nodes know nothing of builds, and nothing of an image or a context is unpacked or run on a
host. `order` checks the request, `runner` sees it through, `stage` carries out the Dockerfile, and
`workshop` has the sandbox and the cache.
"""

from skerry_common.tasks import in_background
from skerry_services.api.builds import upkeep
from skerry_services.api.parts import Parts


async def start(parts: Parts) -> None:
    parts.service.resources.callback(in_background(upkeep.keep_up(parts)).cancel)
