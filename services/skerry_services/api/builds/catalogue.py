"""The built-in templates. Each is a folder in `builtin/`, which is also its build's context.

It holds a `Dockerfile`, and may hold a `template.toml` with fields of `CreateBuildRequest`.
"""

import functools
import tomllib
from pathlib import Path

from google.protobuf import json_format

from skerry import AsyncClient
from skerry.errors import FailedPreconditionError
from skerry.v1.template_pb2 import CreateBuildRequest
from skerry_services.api.auth import callers_key

FOLDER = Path(__file__).parent / "builtin"


@functools.cache
def names() -> list[str]:
    return sorted(path.parent.name for path in FOLDER.glob("*/Dockerfile"))


async def recipe(own_address: str, name: str) -> CreateBuildRequest:
    folder, request = FOLDER / name, CreateBuildRequest()
    if (settings := folder / "template.toml").exists():
        json_format.ParseDict(tomllib.loads(settings.read_text()), request)
    request.dockerfile = (folder / "Dockerfile").read_text()
    async with AsyncClient(own_address, callers_key()) as client:
        request.context_upload = await client.templates.upload(folder)
    return request


async def build(own_address: str, name: str) -> str:
    """Returns the version's id."""
    async with AsyncClient(own_address, callers_key()) as client:
        try:
            return (await client.templates.build(name)).id
        except FailedPreconditionError as error:
            # The step's output follows, and is more than a status can carry.
            cause = str(error).partition("\n")[0]
            raise FailedPreconditionError(
                f"{cause}; see `skerry template logs {name}`", error.reason
            ) from None
