"""The gateway's metrics. They name no host, sandbox or secret: the audit log has those."""

from itertools import product

from skerry_common.metrics import Tally

DECISIONS = Tally(
    "skerry.egress.decisions",
    "Lookups, connections and requests that sandboxes tried",
    ("skerry.decision", "skerry.protocol"),
    product(("allow", "deny"), ("dns", "tcp", "tls", "http", "https")),
)
SECRET_USES = Tally(
    "skerry.secret.uses",
    "Secrets that were added to requests, and requests that were refused one",
    ("skerry.outcome",),
    product(("used", "rate_limited", "unavailable", "unaudited")),
)
