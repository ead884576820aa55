"""Takes the scenarios' figures from asv's own process, where the probe's warm servers can be kept.

asv's launchers would import torch for every parameter, and fork after it has computed. Every other
benchmark is left to asv, with the release's interpreter as its environment.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from asv.runner import Spawner

from torchleak.asv_plugin.discovery import probed_benchmarks
from torchleak.asv_plugin.noise import as_result
from torchleak.asv_plugin.release_runner import ReleaseRunner
from torchleak.asv_plugin.suite import value_without_figure
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.records.model import E, Entry, Record, Timing
from torchleak.support.estimate import Estimate
from torchleak.sweep.timer import Timer


class _NoValue(Exception):
    """Its argument is the entry that says why."""


class ReleaseSpawner(Spawner):  # type: ignore[misc]
    def __init__(
        self,
        env: Any,
        benchmark_dir: str,
        timer: Timer,
        keep: Callable[[Entry], None],
        taken: dict[object, Entry],
    ) -> None:
        """`taken` is shared by the environments, since the matrix does not reach a scenario."""
        self.runner = ReleaseRunner(env, env.torch)
        super().__init__(self.runner, benchmark_dir)
        self._probed = probed_benchmarks(self.benchmark_dir)
        self._measurer, self._timer = Measurer(env.torch), timer
        self._keep, self._taken = keep, taken

    def run(self, name: str, result_file_name: str, **options: Any) -> tuple[str, int]:
        """What to show under --show-stderr, and an exit code."""
        result_file = Path(result_file_name)
        benchmark, _, index = name.partition("-")
        if benchmark in self._probed:
            value, reason = self._run_probed(self._probed[benchmark], int(index or 0))
            result = as_result(value) if isinstance(value, Estimate) else value
            result_file.write_text(json.dumps(result))
            return reason, int(value is None)
        output, status = super().run(name, result_file_name=result_file_name, **options)
        if status == 0 and not _can_be_drawn(text := result_file.read_text()):
            return f"{output}\nIts result must be a finite number, and is: {text[:200]}", 1
        return output, status

    def verdict(self, request: Request) -> Record:
        return self._once(Record, request, lambda: self._measurer.verdict(request).record)

    def timing(self, request: Request) -> Timing:
        return self._once(Timing, request, lambda: self._timer.timing(self._measurer, request))

    def close(self) -> None:
        self._measurer.close()

    def _run_probed(self, benchmark: Any, index: int) -> tuple[Any, str]:
        benchmark.set_param_idx(index)
        chosen = dict(zip(benchmark.param_names, benchmark._build_params(), strict=True))
        instance = benchmark.func.__self__
        arguments = [chosen.get(name) for name in instance.param_names]
        instance.probe = self
        instance.setup(*arguments)
        try:
            value = benchmark.func(*arguments)
        except _NoValue as failure:
            [entry] = failure.args
            return value_without_figure(entry), entry.reason
        return math.nan if value is None else value, ""

    def _once(self, kind: type[E], request: Request, measure: Callable[[], E]) -> E:
        """One verdict feeds all of its figures, and one timing the time and both peaks.

        Stored records are not consulted: asv decides what to skip.
        """
        key = (kind, request.key(self._measurer.release))
        if key not in self._taken:
            self._taken[key] = measure()
            self._keep(self._taken[key])
        if not self._taken[key].has_value:
            raise _NoValue(self._taken[key])
        return cast(E, self._taken[key])


def _can_be_drawn(result: str) -> bool:
    """asv would store whatever a track_ function returns, and then fail to publish."""
    try:
        value = json.loads(result)
        return not any(map(math.isinf, value["samples"] if isinstance(value, dict) else [value]))
    except (ValueError, TypeError, KeyError, OverflowError):
        return False
