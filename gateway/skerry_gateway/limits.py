"""What one sandbox may take of the gateway. A test keeps `docs/security.md` true to these."""

MAX_CONNECTIONS = 512
# To the guest and to upstreams together.
MAX_SOCKETS = 1280
# HTTP/2's. Each is counted for as long as it can hold data, even one that is being refused.
MAX_STREAMS = 512
MAX_LOOKUPS = 32
# Past these, a sandbox is slowed down rather than left unrecorded.
RECORDS_PER_SECOND = 500
RECORD_BURST = 2000

MAX_HEAD_BYTES = 65_536
# For a connection's first bytes, for its TLS handshake, and for the rest of a request's head.
OPENING_SECONDS = 30
CONNECT_SECONDS = 10
