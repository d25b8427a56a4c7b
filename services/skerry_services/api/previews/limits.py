"""`docs/ports.md` lists these, and a test keeps it true."""

MAX_PREVIEWS = 100
MAX_VISITORS = 4096
MAX_HEAD_BYTES = 65_536
# For the whole head of a request, and so also between two requests.
HEAD_SECONDS = 75
