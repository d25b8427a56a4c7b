"""`docs/http.md` lists these, and a test keeps it true."""

from skerry_common import web

MAX_JSON_BYTES = 3_145_728
MAX_JSON_DEPTH = 16
MAX_JSON_VALUES = 65_536
MAX_URL_BYTES = web.MAX_URL_BYTES
MAX_HEADER_BYTES = web.MAX_HEADER_BYTES
JSON_SECONDS = 60
KEEP_ALIVE_SECONDS = 10
