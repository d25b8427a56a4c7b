"""Takes a port that lies in the range from which Linux gives ports to other connections."""

import errno
import socket
import time

# A connection keeps its port for a minute after its end.
_PATIENCE_SECONDS = 70
_POLL_SECONDS = 0.2


def claim(port: int, patience_seconds: float = _PATIENCE_SECONDS) -> socket.socket:
    """No later connection is given the port. Callers are refused until the socket listens."""
    claimed, deadline = socket.socket(), time.monotonic() + patience_seconds
    claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    while True:
        try:
            claimed.bind(("0.0.0.0", port))
            return claimed
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                claimed.close()
                raise OSError(error.errno, f"port {port}: {error.strerror}") from None
        time.sleep(_POLL_SECONDS)
