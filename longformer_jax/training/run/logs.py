"""metrics.jsonl, TensorBoard and the progress bar."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from tqdm.auto import tqdm

from longformer_jax.errors import printable
from longformer_jax.files import JsonDict
from longformer_jax.training.config import Stage, last_step

_SECONDS_BETWEEN_LINES = 30  # a log file gets whole lines instead of a bar


class MetricsLog:
    """One line for each logged step. This one holds only the newest, for the processes that write no file."""

    def __init__(self) -> None:
        self.last: JsonDict = {}
        self.evaluations: dict[int, JsonDict] = {}  # the lines that have one, by step

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a line, or adds to the last one if it has this step."""
        line = self.last if self.last.get("step") == step else {"step": step}
        self.last = line | {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._note_evaluation()

    def _note_evaluation(self) -> None:
        if self.evaluation(self.last["step"]):
            self.evaluations[self.last["step"]] = self.last

    def evaluation(self, step: int) -> JsonDict:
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
                    self._note_evaluation()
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

    def _add(self, step: int, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())


def read_lines(path: Path) -> list[JsonDict]:
    """Those that are whole, so a run may be going on."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [record for line in lines if (record := _parse(line)) is not None]


def _line(record: JsonDict) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse(line: bytes) -> JsonDict | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None


def say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


class Progress:
    def __init__(self, stages: list[Stage], step: int, stop: int, quiet: bool) -> None:
        self._stages, self._stop, self._quiet = stages, stop, quiet
        self._tokens = self._seconds = self._steps = 0.0
        self.restart_clock()
        self._interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._last_line = self._since
        self._bar = tqdm(
            total=stop,
            initial=min(step, stop),
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            miniters=1,
            disable=quiet or not self._interactive,
        )

    def say(self, message: str) -> None:
        if not self._quiet:
            say(message)

    def restart_clock(self) -> None:
        """Leaves the time since the last step, spent compiling or evaluating, out of the speed."""
        self._since = time.perf_counter()

    def advance(self, step: int, stage: Stage, tokens: int, loss: float) -> float:
        """Counts a finished step, and gives the recent tokens per second."""
        now = time.perf_counter()
        memory = 0.95 if step > stage.first_step + 1 else 0  # a stage has its own speed
        self._tokens = memory * self._tokens + tokens
        self._seconds = memory * self._seconds + now - self._since
        self._steps = memory * self._steps + 1
        self._since = now
        rate = self._tokens / self._seconds
        # Later stages are assumed to take this one's time per token. Their wider windows make that a lower bound.
        tokens_left = sum(
            max(0, min(last_step(later), self._stop) - max(later.first_step, step)) * later.batch_size * later.length
            for later in self._stages
        )
        seconds_left = tokens_left / (stage.batch_size * stage.length) * self._seconds / self._steps
        time_left = tqdm.format_interval(seconds_left)
        status = f"step {step}/{self._stop}, loss {loss:.3f}, {rate:,.0f} tokens/s, {time_left} left"
        if self._interactive:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update()
        elif now - self._last_line > _SECONDS_BETWEEN_LINES or step == self._stop:
            self.say(status)
            self._last_line = now
        return rate

    def close(self) -> None:
        self._bar.close()
