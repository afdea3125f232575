"""metrics.jsonl and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class MetricsLog:
    """One line for each logged step. This one holds only the newest, for the processes that write no file."""

    def __init__(self) -> None:
        self.last: dict[str, Any] = {}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a line, or adds to the last one if it has this step."""
        line = self.last if self.last.get("step") == step else {"step": step}
        self.last = line | {name: value if math.isfinite(value) else None for name, value in values.items()}

    def evaluation(self, step: int) -> dict[str, Any]:
        """The evaluation already logged for the newest step, if that is `step`."""
        line = self.last if self.last.get("step") == step else {}
        return {name: value for name, value in line.items() if name.startswith("eval/")}

    def sync(self) -> None:
        """Makes the lines durable. A checkpoint must not outlive the lines before it."""

    def close(self) -> None:
        pass


class MetricsFiles(MetricsLog):
    """Opening them drops whatever a dead run logged after its last checkpoint."""

    def __init__(self, path: Path, tensorboard: Path, resume_step: int) -> None:
        super().__init__()
        self._path, self._last_offset, self._end = path, 0, 0
        with path.open("ab+") as file:
            file.seek(0)
            for line in file:
                record = _parse(line)
                if record is not None and record["step"] > resume_step:
                    break
                if record is not None:
                    self.last, self._last_offset = record, self._end
                elif not line.endswith(b"\n"):
                    break
                self._end += len(line)
            file.truncate(self._end)
        self._events = _Events(tensorboard, resume_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        before, extends = self.last, self.last.get("step") == step
        super().write(step, values)
        self._last_offset = self._last_offset if extends else self._end
        try:
            self._write_last(_line(self.last))  # the new line is the old one extended, so one write replaces it whole
        except OSError:
            self._write_last(_line(before) if extends else b"")  # a full disk may have taken half of it
            raise
        self._events.write(step, values)

    def sync(self) -> None:
        with self._path.open("rb+") as file:
            os.fsync(file.fileno())
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _write_last(self, line: bytes) -> None:
        with self._path.open("rb+") as file:
            file.seek(self._last_offset)
            file.write(line)
            self._end = file.truncate()


class _Events:
    """tensorboardX's SummaryWriter writes in a thread, which a full disk kills. Its next calls then hang."""

    _SECONDS_BETWEEN_FLUSHES = 10

    def __init__(self, folder: Path, resume_step: int) -> None:
        # Here, because it imports torch wherever that is installed.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        self._event, self._writer = Event, RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))
        self._add(0, file_version="brain.Event:2")
        self._add(resume_step + 1, session_log={"status": SessionLog.START})  # hides a dead run's later steps
        self._flushed = -math.inf

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})
        if time.monotonic() - self._flushed > self._SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None
