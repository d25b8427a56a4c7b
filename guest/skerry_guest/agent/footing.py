"""What keeps the agent answering while the guest's programs exhaust its memory."""

import ctypes
from contextlib import suppress
from pathlib import Path

_MCL_CURRENT, _MCL_ONFAULT = 1, 4


def secure() -> None:
    # Before it kills anything the kernel drops code from memory, over and over. This keeps the
    # pages that the agent has used, and loads no others.
    ctypes.CDLL(None).mlockall(_MCL_CURRENT | _MCL_ONFAULT)
    # Each kill would first log every process, of which there may be thousands.
    with suppress(OSError):
        Path("/proc/sys/vm/oom_dump_tasks").write_text("0")
