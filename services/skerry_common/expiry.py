"""Gauges of when the certificates that a service uses begin and end."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from cryptography import x509

from skerry_common import metrics, telemetry
from skerry_common.certificates import BACKDATING

# Named after their settings. Any other kind is Skerry's own.
_OPERATORS = ("tls", "e2b_tls")

_sources: dict[str, Callable[[], str]] = {}


def report(kind: str, current: Callable[[], str]) -> None:
    """`current` returns PEM, or nothing while there is none. It is called in another thread."""
    _sources[kind] = current


def _life(kind: str, pem: str) -> tuple[datetime, datetime]:
    certificate = x509.load_pem_x509_certificate(pem.encode())
    # With its backdating, one that lasts an hour would seem nearly spent when new.
    backdating = timedelta() if kind in _OPERATORS else BACKDATING
    return certificate.not_valid_before_utc + backdating, certificate.not_valid_after_utc


def _read(end: int) -> Iterator[metrics.Reading]:
    for kind, current in _sources.copy().items():
        if pem := current():
            attributes = {"skerry.service": telemetry.service_name(), "skerry.certificate": kind}
            yield _life(kind, pem)[end].timestamp(), attributes


metrics.gauge("skerry.certificate.start", "When it was made, in Unix time", partial(_read, 0), "s")
metrics.gauge("skerry.certificate.expiry", "When it ends, in Unix time", partial(_read, 1), "s")
