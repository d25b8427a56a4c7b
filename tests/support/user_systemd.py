"""A real systemd that manages one unit. It is a user's instance, which leaves the machine alone."""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.docker_host import remove_cgroups
from tests.support.waiting import eventually

# It manages what lies below its own cgroup, and starts only where the system's seems to run.
_START = """
set -e
for root in /sys/fs/cgroup /sys/fs/cgroup/systemd /sys/fs/cgroup/unified; do
    if [ -e $root/cgroup.procs ]; then
        mkdir $root/$0
        echo 0 >$root/$0/cgroup.procs
    fi
done
mkdir -p /run/systemd
mount -t tmpfs tmpfs /run/systemd
mkdir /run/systemd/system
exec /lib/systemd/systemd --user
"""


@contextmanager
def managing(folder):
    """Its units are those in the folder. Yields a shell's words for its systemctl."""
    for target in ("default", "basic"):
        (folder / f"{target}.target").write_text("[Unit]\n")
    env = {"PATH": os.environ["PATH"]}
    env |= dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "SYSTEMD_UNIT_PATH"), str(folder))
    group = f"skerry-systemd-{os.getpid()}"
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", _START, group], env=env) as manager:
        enter = ("nsenter", f"--target={manager.pid}", "--mount", "env", "--ignore-environment")
        variables = (f"{name}={value}" for name, value in env.items())
        try:
            eventually(
                lambda: manager.poll() is not None or Path(folder, "systemd/private").exists()
            )
            yield shlex.join([*enter, *variables, "systemctl", "--user"])
        finally:
            manager.kill()
            manager.wait()
            remove_cgroups(group)
