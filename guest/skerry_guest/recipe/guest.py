"""The guest: `kernel`, `initrd`, and the `tools` drive with the agent and all that it runs."""

import lzma
import shutil
import subprocess
from functools import partial
from pathlib import Path

import skerry_guest
from skerry_guest import wiring
from skerry_guest.recipe import kernel
from skerry_guest.recipe.builder import FILES, SUITE, Builder, BuildError

DEFAULT_KERNEL = "linux-image-cloud-amd64"
# tiny-initramfs only satisfies the kernel package's dependency at the least cost.
_PACKAGES = (
    *("python3-minimal", "libpython3-stdlib", "busybox-static", "kmod", "tiny-initramfs"),
    *("skopeo", "umoci"),
)
_PROGRAMS = ("busybox", "kmod", "python3", "skopeo", "umoci")
_BOOT_MODULES = (
    *("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "virtio_rng"),
    "vmw_vsock_virtio_transport",
    # The wake call lists connections by it, and must not wait for a module to load.
    "tcp_diag",
)
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_EXTRACT_DEB = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
_SOURCE = Path(skerry_guest.__file__).parent


def build_guest(builder: Builder, kernel_package: str = DEFAULT_KERNEL) -> Path:
    """`kernel_package` is a Debian package's name, or the path of a kernel's `.deb` file."""
    local = Path(kernel_package) if kernel_package.endswith(".deb") else None
    if local and not local.is_file():
        raise BuildError(f"guest_kernel names {local}, which is not a file; correct the setting")
    sources = (SUITE, *_PACKAGES, local or kernel_package)
    agent = sorted([*_SOURCE.glob("*.py"), *_SOURCE.glob("agent/*.py")])
    scripts = [FILES / name for name in ("start", "load", "modprobe")]

    def build(folder: Path) -> None:
        # Cached apart from the guest, so that a new agent needs no download.
        runtime = builder.cached("runtime", sources, partial(_fetch, builder, kernel_package))
        builder.progress.step("Packing the guest's kernel and tools drive")
        (vmlinuz,) = runtime.glob("boot/vmlinuz-*")
        (folder / "kernel").write_bytes(kernel.unpack(vmlinuz.read_bytes()))
        tools = folder / "tree"
        _lay_out_tools(builder, runtime, tools, agent, scripts)
        _write_initrd(builder, tools, folder)
        size_mib = sum(path.lstat().st_blocks for path in tools.rglob("*")) // 1700 + 16
        builder.pack(tools, folder / "tools", size_mib, "-O", "^has_journal", "-i", "16384")
        shutil.rmtree(tools)

    inputs = (*sources, Path(__file__), FILES / "init", *agent, *scripts)
    return builder.cached("guest", inputs, build)


def _fetch(builder: Builder, kernel_package: str, folder: Path) -> None:
    builder.progress.step("Downloading the guest's kernel and Python runtime")
    if kernel_package.endswith(".deb"):
        builder.bootstrap(folder, "extract", _PACKAGES)
        (folder / "lib").symlink_to("usr/lib")
        builder.run("sh", "-c", _EXTRACT_DEB, "sh", kernel_package, folder)
    else:
        builder.bootstrap(folder, "extract", (*_PACKAGES, kernel_package))
    if len(list(folder.glob("boot/vmlinuz-*"))) != 1:
        raise BuildError(f"{kernel_package} holds no single kernel; correct guest_kernel")


def _lay_out_tools(
    builder: Builder, runtime: Path, tools: Path, agent: list[Path], scripts: list[Path]
) -> None:
    (stdlib,) = runtime.glob("usr/lib/python3.*")
    programs = [f"usr/bin/{name}" for name in (*_PROGRAMS, stdlib.name)]
    tools.mkdir()
    for part in (*programs, _LIBRARIES, "usr/lib/modules", f"usr/lib/{stdlib.name}"):
        (tools / part).parent.mkdir(parents=True, exist_ok=True)
        builder.run("cp", "--archive", runtime / part, tools / part)
    shutil.rmtree(tools / _LIBRARIES / "gconv")
    (tools / "lib").symlink_to("usr/lib")
    for name in ("modprobe", "depmod"):
        (tools / "usr/bin" / name).symlink_to("kmod")
    packages = tools / "usr/lib" / stdlib.name
    for source in agent:
        _install(source, packages / source.relative_to(_SOURCE.parent))
    for script in scripts:
        _install(script, tools / "bin" / script.name)
    builder.run(*_from_tools(tools, "depmod"), "--basedir", tools, _kernel_release(tools))
    # The drive is read-only, so bytecode that is missing now would be compiled at every boot.
    builder.run(
        *_from_tools(tools, "python3"),
        *("-I", "-S", "-m", "compileall", "-q", "-f", "--invalidation-mode", "unchecked-hash"),
        *("-s", tools, "-p", wiring.TOOLS_MOUNT, packages),
    )
    builder.run("chmod", "-R", "go=rX", tools)


def _write_initrd(builder: Builder, tools: Path, folder: Path) -> None:
    root = folder / "initramfs"
    for name in ("dev", "root", "modules"):
        (root / name).mkdir(parents=True)
    _install(FILES / "init", root / "init")
    _install(tools / "usr/bin/busybox", root / "busybox")
    plan = builder.run(
        *_from_tools(tools, "modprobe"),
        *("--config", "/dev/null", "--dirname", tools, "--set-version", _kernel_release(tools)),
        *("--show-depends", "--all", *_BOOT_MODULES),
    )
    modules = dict.fromkeys(Path(line[7:]) for line in plan if line.startswith("insmod "))
    for position, module in enumerate(modules):
        code = module.read_bytes()
        (root / f"modules/{position:02}-{module.name.partition('.')[0]}.ko").write_bytes(
            lzma.decompress(code) if module.suffix == ".xz" else code
        )
    with (folder / "initrd").open("wb") as initrd:
        subprocess.run(
            [root / "busybox", "cpio", "-o", "-H", "newc"],
            input="\n".join(
                str(path.relative_to(root)) for path in sorted(root.rglob("*"))
            ).encode(),
            stdout=initrd,
            stderr=subprocess.DEVNULL,
            cwd=root,
            check=True,
        )
    shutil.rmtree(root)


def _from_tools(tools: Path, program: str) -> tuple[str | Path, ...]:
    """Runs the guest's own build of a program here, whatever this machine's libraries are."""
    libraries = tools / _LIBRARIES
    loader = libraries / "ld-linux-x86-64.so.2"
    return (loader, "--inhibit-cache", "--library-path", libraries, tools / "usr/bin" / program)


def _kernel_release(tools: Path) -> str:
    return next((tools / "usr/lib/modules").iterdir()).name


def _install(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)
