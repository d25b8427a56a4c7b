"""`docs/http.md` lists these, and a test keeps it true."""

MAX_JSON_BYTES = 3_145_728
MAX_JSON_DEPTH = 16
MAX_JSON_VALUES = 65_536
# Room for the longest path in a guest, with every byte of it percent-encoded, twice over.
MAX_URL_BYTES = 32_768
MAX_HEADER_BYTES = 8190
JSON_SECONDS = 60
KEEP_ALIVE_SECONDS = 10
