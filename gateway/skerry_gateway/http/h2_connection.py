"""h2's connection, bounded in what a peer can make it do, and mended for a graceful GOAWAY.

All that depends on h2's internals is here, so this is the file to check against a new release.
"""

from collections.abc import Iterator
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes

from skerry_gateway import limits

# Parsing is not interrupted, so this bounds how long a run of frames keeps others waiting.
_FRAMES_AT_ONCE = 8
_KNOWN_SETTINGS = frozenset(SettingCodes)


class _Rationed(FrameBuffer):
    """h2 would parse all that it has without a break, and 30 bytes can stand for a whole head."""

    frames_left = 0

    def __next__(self) -> Any:
        if not self.frames_left:
            raise StopIteration
        frame = super().__next__()
        self.frames_left = max(self.frames_left - 1, 0)
        return frame


class BoundedConnection(H2Connection):
    MAX_CLOSED_STREAMS = 1024
    DEFAULT_MAX_HEADER_LIST_SIZE = limits.MAX_HEAD_BYTES

    def __init__(self, *, is_client: bool) -> None:
        super().__init__(H2Configuration(is_client, header_encoding=None))
        self.incoming_buffer = self._frames = _Rationed(server=not is_client)

    def receive_frames(self, data: bytes) -> Iterator[list[events.Event]]:
        """Yields what a few frames gave, before the next few are parsed."""
        while True:
            self._frames.frames_left = _FRAMES_AT_ONCE
            yield self.receive_data(data)
            if self._frames.frames_left:
                return
            data = b""

    def _receive_settings_frame(self, frame: Any) -> Any:
        """h2 would keep every unknown setting, and go through them all at each later frame."""
        frame.settings = {key: v for key, v in frame.settings.items() if key in _KNOWN_SETTINGS}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> Any:
        """h2 takes any GOAWAY for the end, but a graceful one lets the open streams finish."""
        if frame.error_code != ErrorCodes.NO_ERROR:
            return super()._receive_goaway_frame(frame)
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = ErrorCodes.NO_ERROR, frame.last_stream_id
        return [], [event]
