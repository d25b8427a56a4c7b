"""Settings, from `skerry.toml` in the home and from `SKERRY_*` variables, which win."""

import difflib
import json
import os
import re
from contextlib import suppress
from ipaddress import IPv4Network, ip_address
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from skerry import config
from skerry.errors import InvalidArgumentError, quoted
from skerry_common import hostnames, rules
from skerry_common.layout import Layout

PROXY_RESOLVES = "proxy"
# A service's place here is how far above `metrics_listen` its port is.
SERVICES = (
    *("api", "controller", "credential", "e2b"),
    *("vm", "template", "volume", "network", "dataplane", "gateway"),
)
# The node that shares a machine with the control side. It needs no certificate.
LOCAL_NODE = "local"
_MAX_NODE_NAME_LENGTH = 200


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("it must be HOST:PORT, such as 127.0.0.1:7420")
    return match[1] or match[2], int(match[3])


def reachable(listen: str) -> str:
    host, _, port = listen.rpartition(":")
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"


def is_any_address(listen: str) -> bool:
    return reachable(listen) != listen


def _address(text: str) -> str:
    split_address(text)
    return text


def _replicas(addresses: list[str]) -> list[str]:
    """gRPC takes one name, or a list of addresses of one family."""
    if len(addresses) > 1:
        with suppress(ValueError):
            if len({ip_address(split_address(each)[0]).version for each in addresses}) == 1:
                return addresses
        raise ValueError("it must be one HOST:PORT, or a list of IP:PORT, all IPv4 or all IPv6")
    return addresses


def node_name(text: str) -> str:
    name = hostnames.canonical(f"{text}.node") if text.isascii() and "_" not in text else None
    if not name or len(text) > _MAX_NODE_NAME_LENGTH or text.lower() == LOCAL_NODE:
        raise ValueError(
            f"it must be a host's name of up to {_MAX_NODE_NAME_LENGTH} letters, digits, hyphens "
            f"and dots, other than {LOCAL_NODE!r}"
        )
    return text.lower()


def _domain(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?", text):
        raise ValueError("it must be a name and any port, such as sandboxes.example.com")
    return text.lower()


def above(address: str, ports: int) -> str:
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + ports}"


def _first_of_ports(address: str) -> str:
    if split_address(address)[1] + len(SERVICES) > 65536:
        raise ValueError(f"the services need {len(SERVICES)} ports from that one up")
    return address


def split_resolver(text: str) -> tuple[str, int]:
    try:
        host, port = split_address(text) if re.fullmatch(r"(\[.*]|[^:]*):.*", text) else (text, 53)
        return str(ip_address(host.strip("[]"))), port
    except ValueError:
        raise ValueError("it must be an address or ADDRESS:PORT, such as 10.0.0.53") from None


def _resolver(text: str) -> str:
    if text.lower() != PROXY_RESOLVES:
        split_resolver(text)
    return text.lower()


def _range(value: object) -> IPv4Network:
    try:
        return IPv4Network(str(value).strip())
    except ValueError:
        raise ValueError("it must be an IPv4 range, such as 10.1.0.0/16") from None


def _proxy(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ValueError("it must be a URL, such as http://proxy.example.com:3128")


def _store(url: str) -> str:
    if re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]*(/[\w./-]*)?", url):
        return url
    if url.startswith(("/", "~", "file:///")):
        return str(config.absolute(url.removeprefix("file://")))
    raise ValueError("it must be s3://BUCKET/PREFIX, or the absolute path of a folder")


def _as_list(value: object) -> object:
    """A variable holds a list as JSON, or with commas or spaces between its items."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if re.match(r'\s*\[\s*["\]]', value) else re.findall(r"[^\s,]+", value)


def _profiles(value: object) -> dict[str, list[str]]:
    profiles = json.loads(value) if isinstance(value, str) else value
    if not isinstance(profiles, dict):
        raise ValueError("it must be a table, with a list of rules for each name")
    checked = {}
    for name, listed in profiles.items():
        texts = listed if isinstance(listed, list) else [listed]
        if not re.fullmatch(r"@?[A-Za-z0-9._-]+", name):
            raise ValueError(f"{quoted(name)} cannot name a profile; use letters, digits and '-'")
        try:
            rules.parse(map(str, texts), rules.Use.ALLOW)
        except InvalidArgumentError as error:
            raise ValueError(f"in profile {name}, {error}") from None
        checked[name.lower().lstrip("@")] = list(map(str, texts))
    return checked


def _with_links(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Address = Annotated[str, AfterValidator(_address)]
AbsolutePath = Annotated[Path, AfterValidator(config.absolute)]
# Certbot and Kubernetes renew a file by changing a link, so the link is what must be kept.
RenewedPath = Annotated[Path, AfterValidator(_with_links)]
Positive = Annotated[int, Field(gt=0)]
Replicas = Annotated[list[Address], NoDecode, BeforeValidator(_as_list), AfterValidator(_replicas)]
NodeName = Annotated[str, AfterValidator(node_name)]
Ranges = Annotated[
    list[Annotated[IPv4Network, BeforeValidator(_range)]], NoDecode, BeforeValidator(_as_list)
]
Resolvers = Annotated[
    list[Annotated[str, AfterValidator(_resolver)]], NoDecode, BeforeValidator(_as_list)
]


class Settings(BaseSettings):
    """`docs/settings.md` describes each field, and a test keeps it complete."""

    model_config = SettingsConfigDict(
        env_prefix="SKERRY_", env_ignore_empty=True, frozen=True, str_strip_whitespace=True
    )

    home: AbsolutePath = config.DEFAULT_HOME
    cache_dir: AbsolutePath | None = None

    api_listen: Address = config.DEFAULT_ADDRESS
    http_listen: Address | None = None
    preview_listen: Address | None = None
    preview_url: str | None = None
    tls_certificate: RenewedPath | None = None
    tls_key: RenewedPath | None = None
    ca_file: RenewedPath | None = None
    e2b_listen: Address | None = None
    e2b_domain: Annotated[str, AfterValidator(_domain)] | None = None
    e2b_tls_listen: Address | None = None
    e2b_tls_certificate: RenewedPath | None = None
    e2b_tls_key: RenewedPath | None = None
    metrics_listen: Annotated[Address, AfterValidator(_first_of_ports)] | None = None
    database_url: str | None = None
    object_store_url: Annotated[str, AfterValidator(_store)] | None = None
    controller_listen: Address | None = None
    credential_listen: Address | None = None

    cluster_secrets: AbsolutePath | None = None
    api_address: Address | None = None
    controller_address: Replicas = []
    credential_address: Replicas = []
    certificate_seconds: Annotated[int, Field(ge=5, le=90 * 86_400)] = 86_400

    node_name: NodeName | None = None
    node_vcpus: Positive | None = None
    node_memory_mib: Positive | None = None
    dataplane_listen: Address = "127.0.0.1:7422"
    dataplane_advertise: Address | None = None
    pool_size_gib: Positive | None = None
    warm_slots: Annotated[int, Field(ge=0, le=4096)] = 32
    spare_vmms: Annotated[int, Field(ge=0, le=64)] = 2

    vmm: Annotated[Literal["auto", "firecracker", "qemu"], BeforeValidator(_lower)] = "auto"
    disk_mib_per_second: Positive = 500
    disk_operations_per_second: Positive = 20_000
    network_mib_per_second: Positive = 250

    egress_resolver: Resolvers = []
    egress_internal_ranges: Ranges = []
    egress_closed_ranges: Ranges = []
    egress_profiles: Annotated[dict[str, list[str]], NoDecode, BeforeValidator(_profiles)] = {}
    egress_proxy: Annotated[str, AfterValidator(_proxy)] | None = None
    egress_ca_file: RenewedPath | None = None

    audit_retention_days: Annotated[int, Field(gt=0, le=36_500)] = 30
    audit_max_records: Annotated[int, Field(gt=0, le=2**31)] = 100_000
    audit_spool_mib: Positive = 64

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

    @property
    def objects_folder(self) -> Path | None:
        """Nothing, where the object store is S3."""
        url = self.object_store_url or str(self.home / "objects")
        return None if url.startswith("s3://") else Path(url)

    @property
    def credential_listener(self) -> str | None:
        """Where other machines are served: by default, two ports above the controller."""
        if self.credential_listen or not self.controller_listen:
            return self.credential_listen
        return above(self.controller_listen, 2)

    @property
    def scheme(self) -> str:
        return "https" if self.tls_certificate else "http"

    @property
    def has_peers(self) -> bool:
        """Whether a control side talks to other machines."""
        return bool(self.credential_listener or self.controller_address or self.credential_address)

    def secret(self, service: str, name: str) -> Path:
        return (self.cluster_secrets or self.layout.state(service)) / name

    @property
    def http_address(self) -> str:
        return self.http_listen or above(self.api_listen, 4)

    @property
    def preview_address(self) -> str:
        return self.preview_listen or above(self.api_listen, 5)

    @property
    def e2b_address(self) -> str:
        return self.e2b_listen or above(self.api_listen, 6)

    @property
    def e2b_ports_domain(self) -> str:
        """Every name under `localhost` is this machine, with no record in any DNS."""
        _, port = split_address(self.e2b_tls_listen or self.e2b_address)
        return self.e2b_domain or f"localhost:{port}"

    def metrics_address(self, service: str) -> str | None:
        return self.metrics_listen and above(self.metrics_listen, SERVICES.index(service))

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
        # A proxy's URL may hold a password, and a table of profiles is too long to repeat.
        shown = "that" if name in ("egress_proxy", "egress_profiles", "object_store_url") else None
        raise InvalidArgumentError(
            f"{source} cannot be {shown or quoted(str(problem['input']))}: {rule}"
        ) from None
