"""Settings, from `skerry.toml` in the home and from `SKERRY_*` variables, which win."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from skerry import config
from skerry.errors import InvalidArgumentError, quoted
from skerry_common.layout import Layout


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("it must be HOST:PORT, such as 127.0.0.1:7420")
    return match[1] or match[2], int(match[3])


def _address(text: str) -> str:
    split_address(text)
    return text


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Address = Annotated[str, AfterValidator(_address)]
AbsolutePath = Annotated[Path, AfterValidator(config.absolute)]
Positive = Annotated[int, Field(gt=0)]


class Settings(BaseSettings):
    """`docs/settings.md` describes each field, and a test keeps it complete."""

    model_config = SettingsConfigDict(
        env_prefix="SKERRY_", env_ignore_empty=True, frozen=True, str_strip_whitespace=True
    )

    home: AbsolutePath = config.DEFAULT_HOME
    cache_dir: AbsolutePath | None = None

    api_listen: Address = config.DEFAULT_ADDRESS
    database_url: str | None = None
    controller_listen: Address | None = None

    node_vcpus: Positive | None = None
    node_memory_mib: Positive | None = None
    dataplane_listen: Address = "127.0.0.1:7422"
    dataplane_advertise: Address | None = None
    pool_size_gib: Positive | None = None

    vmm: Annotated[Literal["auto", "firecracker", "qemu"], BeforeValidator(_lower)] = "auto"
    disk_mib_per_second: Positive = 500
    disk_operations_per_second: Positive = 20_000
    network_mib_per_second: Positive = 250

    firecracker_archive: AbsolutePath | None = None
    firecracker_dir: AbsolutePath | None = None
    guest_kernel: str = "linux-image-cloud-amd64"
    debian_mirror: str | None = None
    proxy: str | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.home)

    @property
    def cache(self) -> Path:
        return self.cache_dir or self.home / "cache"

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load() -> Settings:
    """For the operator's commands. Services get their settings as variables, from `skerry up`."""
    named = os.environ.get("SKERRY_CONFIG")
    path = Path(named) if named else config.home() / "skerry.toml"
    values = config.read_toml(path) if named or path.exists() else {}
    for key in sorted(values.keys() - (Settings.model_fields.keys() - {"home"})):
        if key == "home":
            advice = "set SKERRY_HOME instead"
        elif nearest := difflib.get_close_matches(key.lower(), Settings.model_fields, n=1):
            advice = f"did you mean {nearest[0]}?"
        else:
            advice = "docs/settings.md lists them all"
        raise InvalidArgumentError(f"{path}: {quoted(key)} is not a setting; {advice}")
    try:
        return Settings(**{key: value for key, value in values.items() if value != ""})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        variable = f"SKERRY_{name.upper()}"
        source = variable if os.environ.get(variable) else f"{name} in {path}"
        rule = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        raise InvalidArgumentError(
            f"{source} cannot be {quoted(str(problem['input']))}: {rule}"
        ) from None
