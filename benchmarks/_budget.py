"""Counts the seconds that runs take, and has commands take turns on a device."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator


@dataclasses.dataclass
class Budget:
    """The seconds that are left for runs.

    Attributes:
        lock: Commands that name the same file compile at once, and run in turns.
    """

    left: float
    lock: str | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for the device, and charges the time for which it is then held."""
        with contextlib.ExitStack() as files:
            if self.lock:
                import fcntl  # Windows lacks it, and can run without a lock.

                fcntl.flock(files.enter_context(open(self.lock, "w")), fcntl.LOCK_EX)
            began = time.monotonic()
            yield
            self.left -= time.monotonic() - began
