from hypothesis import given
from hypothesis import strategies as st

from skerry_guest.agent.output import CHUNK_BYTES, RETAINED_BYTES, WINDOW_BYTES, Cursor, OutputLog

writes = st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(min_size=1)))


@given(writes, st.integers(0, 100))
def test_reading_from_any_offset_gives_the_rest_in_order(writes, offset):
    log, read = OutputLog(), []
    for stream, data in writes:
        log.append(stream, data)
    expected = [(stream, byte) for stream, data in writes for byte in data][offset:]
    while chunk := log.read(offset):
        read += [(chunk.stream, byte) for byte in chunk.data]
        offset = chunk.end
    assert read == expected


def test_with_no_reader_old_output_goes_and_the_gap_shows():
    log = OutputLog()
    for _ in range(100):
        log.append("stdout", bytes(CHUNK_BYTES))
    assert not log.is_full
    assert log.footprint_bytes <= RETAINED_BYTES
    assert log.read(0).offset >= log.end - RETAINED_BYTES


def test_a_slow_reader_holds_the_process_back_and_loses_nothing():
    log, cursor = OutputLog(), Cursor(0)
    log.cursors.add(cursor)
    while not log.is_full:
        log.append("stdout", bytes(1000))
    assert WINDOW_BYTES <= log.end < WINDOW_BYTES + 1000
    assert log.read(0).offset == 0
    cursor.offset = log.end
    assert not log.is_full


def test_alternating_single_bytes_cannot_fill_memory():
    log = OutputLog()
    log.cursors.add(Cursor(0))
    while not log.is_full:
        log.append(("stdout", "stderr")[log.end % 2], b"x")
    assert log.footprint_bytes < 3 * RETAINED_BYTES
