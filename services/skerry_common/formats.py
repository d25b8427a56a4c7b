"""The version of everything that outlives a release. docs/compatibility.md lists them.

Raise one when an older Skerry would misread what is written, or fail on a field of it, and go on
reading the versions before it. tests/unit/test_formats.py keeps a sample of each.
"""

import json
from dataclasses import dataclass
from typing import Any

from skerry.errors import DataLossError, FailedPreconditionError
from skerry_guest import protocol

TOO_NEW = "FORMAT_TOO_NEW"


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def check(self, found: int, source: object, reader: str = "Skerry") -> None:
        if found > self.version:
            raise FailedPreconditionError(
                f"{source} is from a newer Skerry: its {self.name} is version {found}, and the "
                f"newest known here is {self.version}; upgrade {reader}",
                TOO_NEW,
            )

    def dumps(self, fields: dict[str, Any]) -> bytes:
        return json.dumps({"format": self.version, **fields}).encode()

    def loads(self, content: bytes, source: object) -> dict[str, Any]:
        """Damage is a `DataLossError`, so whoever tolerates that still refuses a newer format."""
        try:
            fields = json.loads(content)
        except ValueError:
            fields = None
        if not (isinstance(fields, dict) and type(fields.get("format")) is int):
            raise DataLossError(f"{source} is damaged, or is not Skerry's {self.name}")
        self.check(fields.pop("format"), source)
        return fields


HOME = Format("home layout", 1)
BACKUP = Format("backup layout", 1)
STORED_MANIFEST = Format("stored manifest", 1)
SNAPSHOT_MANIFEST = Format("snapshot manifest", 1)
SNAPSHOT_LINEAGE = Format("snapshot lineage", 1)
NODE_MANIFEST = Format("node manifest", 1)
MACHINE_RECORD = Format("machine record", 1)
EGRESS_POLICY = Format("egress policy", 1)
AUDIT_SPOOL = Format("audit spool", 1)
KEY_RING = Format("key ring", 1)
ENROLMENT = Format("enrolment", 1)
TOKEN = Format("token format", 1)
INSTALLATION = Format("installation record", 1)
STATUS = Format("status record", 1)
NODE_PROTOCOL = Format("node protocol", 1)
AGENT_PROTOCOL = Format("agent protocol", protocol.VERSION)
