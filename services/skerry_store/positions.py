"""A row's place in a listing by age, as text. It still holds once that row is deleted."""

from skerry.v1.checkpoint_pb2 import Checkpoint
from skerry.v1.template_pb2 import Build, Template


def of(item: Checkpoint | Template | Build) -> str:
    return f"{item.create_time.ToDatetime():%Y%m%d%H%M%S%f}-{item.id}"


def in_sql(table: str) -> str:
    return f"to_char(create_time AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS-') || {table}.id"
