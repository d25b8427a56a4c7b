"""PostgreSQL has one set of numbers for advisory locks, whichever module takes them."""

import re
from pathlib import Path

from skerry_store.snapshots import BACKUP_LOCK


def test_no_two_advisory_locks_have_one_number():
    numbers = [
        int(number, 0)
        for path in (Path(__file__).parents[2] / "services").rglob("*.py")
        for number in re.findall(r"^\w*_LOCK = (\d\w*)", path.read_text(), re.MULTILINE)
    ]
    assert BACKUP_LOCK in numbers
    assert sorted(numbers) == sorted(set(numbers))
