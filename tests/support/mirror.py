"""A copy of the part of Debian's archive that guests install from, for the sealed world to serve.

Its indexes are Debian's own, so a guest checks their signatures as it would anywhere.
"""

import shutil
import subprocess
import time
import urllib.request
from urllib.parse import unquote, urlsplit

from skerry_guest.recipe.base import build_base

PACKAGES = (
    *("chromium-headless-shell", "libnss3-tools", "fonts-dejavu-core"),
    *("docker.io", "docker-cli"),
)


def build(builder):
    """Returns a folder that has one for each host."""
    base = build_base(builder)

    def read(path):
        dump = ["debugfs", "-R", f"cat {path}", base / "disk"]
        return subprocess.run(dump, check=True, capture_output=True, text=True).stdout

    def fill(folder):
        builder.progress.step("Copying Debian's packages for the sealed world")
        proxies = dict.fromkeys(("http", "https"), builder.proxy) if builder.proxy else None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
        schemes, lines = {}, []

        def fetch(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            url = f"{schemes[name.partition('/')[0]]}://{name}"
            with opener.open(url, timeout=120) as source, (folder / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)

        for *_, url, suite, _ in map(str.split, read("/etc/apt/sources.list").splitlines()):
            parts = urlsplit(url)
            schemes[parts.netloc], archive = parts.scheme, f"{parts.netloc}{parts.path}"
            for index in ("InRelease", "main/binary-amd64/Packages.xz"):
                fetch(f"{archive}/dists/{suite}/{index}")
            lines.append(f"deb [trusted=yes] file:{folder}/{archive} {suite} main\n")
        for line in _plan(builder, folder / "apt", "".join(lines), read("/var/lib/dpkg/status")):
            fetch(unquote(line.split("'")[1]).removeprefix(f"file:{folder}/"))

    # Some of the indexes expire after a week.
    return builder.cached("mirror", [base.name, time.strftime("%F"), *PACKAGES], fill)


def _plan(builder, root, sources, status):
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
    install = ("apt-get", "install", "-qq", "--print-uris", "--no-install-recommends", *PACKAGES)
    plan = subprocess.run(install, env=env, check=True, capture_output=True, text=True).stdout
    shutil.rmtree(root)
    return plan.splitlines()
