import subprocess
from contextlib import contextmanager


@contextmanager
def immutable(path):
    subprocess.run(["chattr", "+i", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["chattr", "-i", path], check=True)


@contextmanager
def replaced(path, content):
    original = path.rename(path.with_name(f"{path.name}.original"))
    if content is not None:
        path.write_bytes(content)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        original.rename(path)
