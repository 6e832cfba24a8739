"""One event file in the run folder, which every start goes on with.

`tracked.json` beside it says how many of its bytes count. What a kill has left beyond is cut off.
"""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import TRACKED, RunFolder, read_json, replace_json
from tenure.supervisor.records.metrics import Row


class Sink:
    def __init__(self, folder: RunFolder) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        self._note = folder.tensorboard / TRACKED
        path = folder.tensorboard / f"events.out.tfevents.0.{folder.identity()['id']}"
        self._file = open(path, "ab")  # noqa: SIM115
        note = read_json(self._note)
        if note is None or note["bytes"] > self._file.tell():  # All the rows are still there.
            note = {"mark": Mark(), "bytes": 0}
        self._file.seek(self._file.truncate(note["bytes"]))
        self.mark = Mark(*note["mark"])
        if not note["bytes"]:  # TensorBoard takes a file's first START for no restart.
            self._write([Event(file_version="brain.Event:2"), _start(0)], self.mark)

    def rewind(self, mark: Mark) -> None:
        self._write([_start(mark.step + 1)], mark)
        self.mark = mark

    def send(self, rows: list[Row], mark: Mark) -> None:
        def event(row: Row) -> Event:
            values = [
                Summary.Value(tag=tag, simple_value=value) for tag, value in row.logged.items()
            ]
            return Event(step=row.place[0], summary=Summary(value=values))

        self._write(list(map(event, rows)), mark)

    def close(self, state: str) -> None:
        self._file.close()

    def _write(self, events: list[Event], mark: Mark) -> None:
        writer = RecordWriter(self._file)
        for event in events:
            event.wall_time = time.time()
            writer.write(event.SerializeToString())
        self._file.flush()
        replace_json(self._note, {"mark": mark, "bytes": self._file.tell()})


def _start(step: int) -> Event:
    """It has TensorBoard drop the points from this step on."""
    return Event(step=step, session_log=SessionLog(status=SessionLog.START))
