"""The progress bar, and messages that do not tear it."""

import re
import sys
import time

from tqdm.auto import tqdm

from longformer_jax.training.stages import Stage, last_step

_SECONDS_BETWEEN_LINES = 30  # a log file gets whole lines instead of a bar


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would obey instead of showing."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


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

    def start_stage(self) -> None:
        self._tokens = self._seconds = self._steps = 0.0

    def advance(self, step: int, stage: Stage, tokens: int, loss: float) -> float:
        """Counts a finished step, and gives the recent tokens per second."""
        now = time.perf_counter()
        memory = 0.95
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
