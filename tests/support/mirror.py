"""A copy of the part of Debian's archive that guests install from, for the sealed world to serve.

Its indexes are Debian's own, so a guest checks their signatures as it would anywhere.
"""

import shutil
import subprocess
import time
import urllib.request
from urllib.parse import unquote, urlsplit

from skerry_guest.recipe.base import build_base

SERVED = ("chromium-headless-shell", "libnss3-tools", "fonts-dejavu-core")
# An emulated guest would take minutes over these, so they are unpacked here.
UNPACKED = ("docker.io", "docker-cli")
# Some of the indexes expire after a week. This is read once, as a run may pass midnight.
_TODAY = time.strftime("%F")


def build(builder):
    """Returns a folder with `hosts`, which has one for each, and `unpacked`."""
    base = build_base(builder)

    def read(path):
        dump = ["debugfs", "-R", f"cat {path}", base / "disk"]
        return subprocess.run(dump, check=True, capture_output=True, text=True).stdout

    def fill(folder):
        builder.progress.step("Copying Debian's packages for the sealed world")
        proxies = dict.fromkeys(("http", "https"), builder.proxy) if builder.proxy else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        hosts, schemes, lines = folder / "hosts", {}, []

        def fetch(name):
            (hosts / name).parent.mkdir(parents=True, exist_ok=True)
            url = f"{schemes[name.partition('/')[0]]}://{name}"
            with opener.open(url, timeout=120) as source, (hosts / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            return hosts / name

        for *_, url, suite, _ in map(str.split, read("/etc/apt/sources.list").splitlines()):
            parts = urlsplit(url)
            schemes[parts.netloc], archive = parts.scheme, f"{parts.netloc}{parts.path}"
            for index in (
                "InRelease",
                "main/binary-amd64/Packages.xz",
                "main/i18n/Translation-en.xz",
            ):
                fetch(f"{archive}/dists/{suite}/{index}")
            lines.append(f"deb [trusted=yes] file:{hosts}/{archive} {suite} main\n")
        plan = _planner(builder, folder / "apt", "".join(lines), read("/var/lib/dpkg/status"))
        for packages in (SERVED, UNPACKED):
            for url in plan(packages):
                package = fetch(url.removeprefix(f"file:{hosts}/"))
                if packages is UNPACKED:
                    builder.run("dpkg-deb", "--extract", package, folder / "unpacked")
        shutil.rmtree(folder / "apt")

    return builder.cached("mirror", [base.name, _TODAY, *SERVED, "", *UNPACKED], fill)


def _planner(builder, root, sources, status):
    """Has apt say which files the packages need, on top of what the base template has."""
    for name in ("etc/apt/apt.conf.d", "var/lib/apt/lists", "var/cache/apt", "var/lib/dpkg"):
        (root / name).mkdir(parents=True)
    (root / "etc/apt/sources.list").write_text(sources)
    (root / "var/lib/dpkg/status").write_text(status)
    settings = {"Dir": root, "Dir::State::status": root / "var/lib/dpkg/status"}
    settings |= {"Acquire::Languages": "none", "APT::Sandbox::User": "root"}
    (root / "apt.conf").write_text(
        "".join(f'{key} "{value}";\n' for key, value in settings.items())
    )
    env = {"APT_CONFIG": str(root / "apt.conf")}
    builder.run("apt-get", "update", env=env)

    def plan(packages):
        ask = ("apt-get", "install", "-qq", "--print-uris", "--no-install-recommends", *packages)
        lines = subprocess.check_output(ask, env=env, text=True).splitlines()
        return [unquote(line.split("'")[1]) for line in lines]

    return plan
