"""A PostgreSQL server that is not Skerry's own, as an operator would bring one."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from skerry_common.layout import Layout
from skerry_stack import postgres
from tests.support.waiting import eventually


@contextmanager
def given_database():
    """Yields its URL. It listens on a Unix socket, which every network namespace can reach."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        programs, data = postgres.programs(Layout(folder)), folder / "data"
        folder.chmod(0o755)
        shutil.chown(folder, "nobody")
        quietly = {"user": "nobody", "cwd": "/", "stdout": subprocess.DEVNULL}
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=me", data]
        subprocess.run(initdb, check=True, **quietly)
        argv = [programs / "postgres", "-D", data, "-k", folder, "-c", "listen_addresses="]
        with subprocess.Popen(argv, stderr=subprocess.DEVNULL, **quietly) as server:
            try:
                probe = [programs / "pg_isready", "--quiet", "--host", folder]
                eventually(lambda: subprocess.run(probe).returncode == 0)
                yield f"postgresql://me@/postgres?host={folder}"
            finally:
                server.send_signal(signal.SIGINT)
