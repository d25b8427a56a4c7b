"""What differs between Firecracker's releases, and fetching the official one."""

import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skerry.errors import FailedPreconditionError, UnavailableError
from skerry_dataplane.vmm import firecracker
from skerry_dataplane.vmm.driver import Shape
from skerry_guest.recipe.builder import Builder
from skerry_stack.firecracker_release import Release, install
from skerry_stack.prerequisites import kvm_problem
from skerry_stack.progress import Steps


@pytest.mark.parametrize("version", ["1.11.0", "1.16.0", "1.16.1", "unknown"])
def test_releases_with_known_faults_are_refused(version):
    with pytest.raises(FailedPreconditionError, match="not supported"):
        firecracker.parse_version(f"Firecracker v{version}\n")


@pytest.mark.parametrize(
    ("version", "tracking", "large"),
    [("1.12.1", "enable_diff_snapshots", "Full"), ("1.15.1", "track_dirty_pages", "Diff")],
)
def test_requests_follow_the_release(version, tracking, large):
    version = firecracker.parse_version(f"Firecracker v{version}\n\nSupported snapshot...")
    fields = {"snapshot_path", "mem_backend", "resume_vm", tracking}
    assert set(firecracker.load_request(version)) == fields
    kinds = [firecracker.snapshot_request(version, Shape(1, mib)) for mib in (3072, 3073)]
    assert [kind["snapshot_type"] for kind in kinds] == ["Diff", large]


@pytest.mark.parametrize(
    ("flags", "has_device", "problem"),
    [
        ("fpu vmx sse", True, None),
        ("fpu svm", True, None),
        ("fpu svm_lock hypervisor", True, "the CPU shows neither vmx nor svm"),
        ("fpu vmx", False, "/dev/kvm is missing"),
    ],
)
def test_kvm_needs_both_the_device_and_the_cpu(flags, has_device, problem):
    assert kvm_problem(f"processor\t: 0\nflags\t\t: {flags}\n", has_device) == problem


@pytest.fixture
def archive():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name in ("firecracker-v9-x86_64", "firecracker-v9-x86_64.debug", "jailer-v9-x86_64"):
            member = tarfile.TarInfo(f"release-v9-x86_64/{name}")
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return content.getvalue()


@pytest.fixture
def site(archive, monkeypatch):
    """Serves the archive, as a site or as a proxy, and notes what was asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(200 if self.path.endswith("/v9/firecracker-v9-x86_64.tgz") else 404)
            self.end_headers()
            self.wfile.write(archive)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def release(archive, site):
    return Release("v9", hashlib.sha256(archive).hexdigest(), site.url)


@pytest.fixture
def builder(tmp_path):
    return Builder(tmp_path / "cache", Steps(None))


def test_a_release_is_downloaded_once(builder, release, site):
    folder = install(builder, None, release)
    assert (folder / "firecracker").read_text() == "firecracker-v9-x86_64"
    assert (folder / "jailer").stat().st_mode & 0o777 == 0o755
    assert (install(builder, None, release), len(site.asked)) == (folder, 1)


def test_a_proxy_is_used(builder, release, site):
    install(replace(builder, proxy=site.url), None, replace(release, site="http://localhost:1"))
    assert site.asked == ["http://localhost:1/v9/firecracker-v9-x86_64.tgz"]


def test_a_local_archive_is_verified_and_needs_no_network(
    builder, release, site, archive, tmp_path
):
    path = tmp_path / "copy.tgz"
    path.write_bytes(archive + b"tampered")
    with pytest.raises(FailedPreconditionError, match="SHA-256"):
        install(builder, path, release)
    assert list(builder.cache.glob("firecracker*/")) == []
    path.write_bytes(archive)
    assert (install(builder, path, release) / "jailer").exists()
    assert site.asked == []


def test_a_failed_download_names_the_ways_around_it(builder, release):
    with pytest.raises(UnavailableError, match=r"set proxy, or .* firecracker_archive"):
        install(builder, None, replace(release, tag="v8"))
