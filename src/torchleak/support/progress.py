"""Progress and warnings are log records. Whoever owns the terminal decides how to show them."""

import functools
import logging

log = logging.getLogger("torchleak")
log.setLevel(logging.INFO)
warn_once = functools.cache(log.warning)


class OnceLog(set[str]):
    """Logs each message the first time that it is given."""

    def say(self, message: str, level: int = logging.INFO) -> None:
        if message not in self:
            self.add(message)
            log.log(level, message)
