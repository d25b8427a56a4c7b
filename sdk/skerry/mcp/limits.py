"""`docs/mcp.md` lists these, and a test keeps it true."""

DEFAULT_SANDBOXES = 8
DEFAULT_CHECKPOINTS = 16
DEFAULT_TIMEOUT_SECONDS = 120
MAX_TIMEOUT_SECONDS = 3600
MAX_OUTPUT_BYTES = 16_384
MAX_READ_BYTES = 65_536
MAX_LISTED_FILES = 200
# For a session that was killed outright, and so could not clear up.
ABANDONED_HOURS = 24
