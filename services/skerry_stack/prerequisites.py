"""What a machine must have. Each check raises one line that names the remedy."""

import errno
import os
import platform
import re
import shutil
import socket
import stat
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from skerry.errors import FailedPreconditionError
from skerry_common.settings import Settings, split_address
from skerry_dataplane import cgroup
from skerry_guest.recipe.builder import KEYRING

# Each program, with the Debian package that has it.
_NODE = {"nft": "nftables", "mkfs.btrfs": "btrfs-progs", "mkfs.ext4": "e2fsprogs", "mount": "mount"}
_QEMU = {"qemu-system-x86_64": "qemu-system-x86", "setpriv": "util-linux"}
_BUILD = {"mmdebstrap": "mmdebstrap", "mkfs.ext4": "e2fsprogs", "zstd": "zstd", "xz": "xz-utils"}
_PACKAGES = ("skerry", "skerry_services", "skerry_dataplane", "skerry_gateway", "skerry_guest")
_KVM = Path("/dev/kvm")


def _missing(message: str) -> FailedPreconditionError:
    return FailedPreconditionError(message, "MISSING_PREREQUISITE")


def check_machine() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise _missing(
            f"a stack needs Linux on x86_64, and this is {sys.platform} on {platform.machine()}; "
            "run it elsewhere and set SKERRY_URL"
        )
    if os.geteuid() != 0:
        raise _missing("this command needs root; run it again with sudo")
    # Root's PATH does not always have the folders where nft and mkfs are.
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


def kvm_problem(cpuinfo: str, has_device: bool) -> str | None:
    """/dev/kvm alone proves nothing: a paravirtual KVM has it, and hangs a stock kernel."""
    if not re.search(r"^flags\s*:.*\b(vmx|svm)\b", cpuinfo, re.MULTILINE):
        return "the CPU shows neither vmx nor svm"
    return None if has_device else f"{_KVM} is missing"


def choose_vmm(settings: Settings) -> tuple[str, str]:
    """Returns the VMM and the reason. Where KVM should work, there is no quiet downgrade."""
    problem = kvm_problem(Path("/proc/cpuinfo").read_text(), _KVM.exists())
    if settings.vmm == "firecracker" and problem:
        raise _missing(f"Firecracker needs KVM, and {problem}; enable it, or set SKERRY_VMM=qemu")
    if settings.vmm != "auto":
        return settings.vmm, "the vmm setting asks for it"
    return ("qemu", problem) if problem else ("firecracker", "KVM is available")


def check_node(vmm: str) -> None:
    _check_programs({**_NODE, **(_QEMU if vmm == "qemu" else {})})
    if not Path("/dev/net/tun").exists():
        raise _missing("/dev/net/tun is missing; run `sudo modprobe tun`")
    cgroup.check_controllers()


def check_build_tools() -> None:
    _check_programs(_BUILD, () if KEYRING.exists() else ("debian-archive-keyring",))


def check_port(address: str, setting: str) -> None:
    host, port = split_address(address)
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        remedy = "stop what is using it, or " if error.errno == errno.EADDRINUSE else ""
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise FailedPreconditionError(
            f"cannot listen on {address} ({cause}); {remedy}set SKERRY_{setting.upper()} to "
            "another HOST:PORT",
            "PORT_TAKEN",
        ) from None


def code_folders() -> list[Path]:
    """Where a service's interpreter and code are, by every name that it may reach them."""
    specs = [find_spec(name) for name in _PACKAGES]
    packages = [Path(spec.origin).parent.parent for spec in specs if spec and spec.origin]
    folders = {Path(sys.prefix), Path(sys.base_prefix), *packages}
    return sorted({folder.resolve() for folder in folders})


def check_code_is_readable() -> None:
    for folder in code_folders():
        if not folder.stat().st_mode & stat.S_IROTH:
            raise _missing(
                f"services run as users of their own and cannot read {folder}; "
                f"run `sudo chmod -R o+rX {folder}`"
            )


def _check_programs(programs: dict[str, str], also_missing: Iterable[str] = ()) -> None:
    absent = {name: package for name, package in programs.items() if not shutil.which(name)}
    absent.update((package, package) for package in also_missing)
    if absent:
        raise _missing(
            f"{', '.join(absent)} {'is' if len(absent) == 1 else 'are'} not installed; "
            f"run `sudo apt-get install {' '.join(absent.values())}`"
        )
