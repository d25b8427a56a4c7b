import asyncio
import logging
from pathlib import Path

from skerry_guest.agent import footing, network
from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.server import Agent


def main() -> None:
    logging.basicConfig(format="agent: %(message)s")
    Path("/proc/self/comm").write_text("skerry-agent")
    listener = network.configure()
    footing.secure()
    asyncio.run(Agent(Cgroups()).serve(listener))


main()
