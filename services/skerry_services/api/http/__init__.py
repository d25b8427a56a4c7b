from skerry_services.api.parts import Parts


async def start(parts: Parts) -> None:
    """What it holds is released through `parts.service.resources`."""
