"""This module writes metrics for TensorBoard, into one event file that every start appends to.

The file is in the run folder. `tracked.json` beside it has the mark, and says how many of the
file's bytes count. Whatever a kill has left beyond those is cut off.
"""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tenure.actors.trackers.actor import Mark
from tenure.supervisor.records.folder import TRACKED, RunFolder, read_json, replace_json
from tenure.supervisor.records.metrics import Row


class TensorBoardWriter:
    """A `TensorBoardWriter` is the `MetricWriter` for TensorBoard."""

    def __init__(self, folder: RunFolder) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        self._record_path = folder.tensorboard / TRACKED
        path = folder.tensorboard / f"events.out.tfevents.0.{folder.identity()['id']}"
        self._file = open(path, "ab")  # noqa: SIM115
        record = read_json(self._record_path)
        if record is None or record["bytes"] > self._file.tell():
            # The file cannot be trusted, so it is written anew. `metrics.jsonl` has every row.
            record = {"mark": Mark(), "bytes": 0}
        self._file.seek(self._file.truncate(record["bytes"]))
        self.mark = Mark(*record["mark"])
        if not record["bytes"]:  # TensorBoard takes a file's first START for no restart.
            self._write([Event(file_version="brain.Event:2"), _session_start(0)], self.mark)

    def rewind(self, mark: Mark) -> None:
        self._write([_session_start(mark.step + 1)], mark)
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
        """Appends the events, and only then records that they count."""
        writer = RecordWriter(self._file)
        for event in events:
            event.wall_time = time.time()
            writer.write(event.SerializeToString())
        self._file.flush()
        replace_json(self._record_path, {"mark": mark, "bytes": self._file.tell()})


def _session_start(step: int) -> Event:
    """Returns the event that makes TensorBoard drop the points from this step on."""
    return Event(step=step, session_log=SessionLog(status=SessionLog.START))
