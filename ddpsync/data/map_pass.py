"""A pass over a map-style dataset, whose batches are planned when it starts."""

import itertools
import logging
from typing import Any

from ddpsync.core.seeds import derive_seed
from ddpsync.data import planner
from ddpsync.data.base_pass import Pass, Received
from ddpsync.data.data_check import require_same_samples
from ddpsync.data.failures import FailureLog
from ddpsync.data.forecast import Forecast
from ddpsync.data.next_epochs import guess_epochs, obstacle_to_guessing
from ddpsync.data.position import Progress, Seeds
from ddpsync.data.tasks import Spares, Task
from ddpsync.data.workers import Prefetcher, Results

_MOST_WRONG_GUESSES = 3  # in a row. Each wastes loading, and may cost new workers.


class MapPass(Pass):
    _results: Results | None = None
    _forecast: Forecast | None = None  # the history has it between passes

    def __len__(self) -> int:
        if self.length is not None:
            return self.length
        ranks = self._context.ranks(needs_others=False)
        return planner.length(
            self._context, self._context.position.upcoming(), ranks.size, ranks.rank
        )

    def _begin(self, progress: Progress, seeds: Seeds, is_nested: bool) -> Progress:
        if progress.is_finished:
            self.length = progress.done
            return progress
        context, ranks = self._context, self._ranks
        progress, self._is_seeded = planner.plan_epoch(context, progress, seeds, ranks, is_nested)
        self._progress = progress._replace(dataset_length=context.shared_length())
        self._seeds, history = seeds, context.history
        self._tasks = planner.tasks_of(context, progress, ranks.rank)
        self.length = self._tasks.numbers.stop
        if not is_nested and (progress.done == 0 or history.failures.epoch != progress.epoch):
            history.failures = FailureLog(progress.epoch)
        probed = self._indices_to_probe()
        self._open(probed, is_nested)
        if probed:
            self._check_data(probed)
        return self._progress

    def _receive(self) -> Received:
        assert self._results is not None
        task, header, batch = self._results.next()
        indices, real = task.indices or [], task.real
        if header.failures:
            limit = self._context.workers.options.max_failures
            self._context.history.failures.add(header, limit, self._ranks.global_rank)
        if header.indices:
            indices, real = header.indices, len(header.indices) * real // len(indices)
        return Received(header, batch, task.number, len(indices), real, indices, task.place)

    def _continue_after_peek(self, has_twin: bool) -> None:
        progress = self._progress
        if has_twin:  # as in zip(loader, loader), which must not pair each sample with itself
            seed = derive_seed(progress.noise_seed or 0, "twin")
            progress = progress._replace(noise_seed=seed)
            if self._is_seeded:
                plans = tuple(plan.shuffled(seed) for plan in progress.plans_left())
                progress = progress._replace(plans=plans, planned_at=progress.done)
            self._progress = progress
        if has_twin or self._context.keeps_workers:
            self._close()
            self._tasks = planner.tasks_of(self._context, progress, self._ranks.rank)
            self._open([], is_beside_another=True)

    def _close(self) -> None:
        results, forecast, self._results, self._forecast = self._results, self._forecast, None, None
        if forecast and self._progress.is_finished:
            self._context.history.forecast = forecast
        elif results:
            results.close()
            self._context.history.wrong_guesses += bool(forecast and self._records > 1)

    def _open(self, probed: list[Any], is_beside_another: bool) -> None:
        context, tasks = self._context, self._tasks
        if not (tasks.numbers or probed):
            return
        is_kept = context.keeps_workers and not is_beside_another
        looks_across = is_kept and context.workers.options.prefetch_next_epoch
        setup = context.workers, context.fetcher.collate_fn
        if not (looks_across and not probed and self._take_over_forecast(setup)):
            # Workers that are kept are seeded once, so their seed cannot depend on the epoch.
            seed = derive_seed(self._seeds.shared if is_kept else tasks.seed, self._ranks.rank)
            probes = self._probes(probed)  # each index goes to the same worker twice
            results = self._start_workers(itertools.chain(probes, probes, tasks), seed, is_kept)
            self._results = results
            if looks_across and isinstance(results, Prefetcher) and self._may_guess():
                guesses = guess_epochs(context, self._progress, self._seeds, self._ranks)
                self._forecast = Forecast(results, guesses, setup)
        if self._forecast:
            self._forecast.cover(context.workers.depth.most)

    def _probes(self, indices: list[Any]) -> list[Task]:
        tasks, seed = self._tasks, self._seeds.shared
        step = self._step_of(tasks.numbers.start)
        spares = Spares([], None) if tasks.has_spares else None  # so that one that hangs is ended
        return [
            Task(number, [index], step, seed, tasks.dataset_epoch, spares=spares, is_probe=True)
            for number, index in enumerate(indices)
        ]

    def _take_over_forecast(self, setup: Any) -> bool:
        history = self._context.history
        forecast, history.forecast = history.forecast, None
        if forecast and forecast.move_on_to(self._tasks, setup):
            self._forecast, self._results, history.wrong_guesses = forecast, forecast.prefetcher, 0
        elif forecast:
            forecast.prefetcher.close()
            history.wrong_guesses += 1
        return self._forecast is not None

    def _may_guess(self) -> bool:
        history = self._context.history
        if history.has_stopped_guessing:
            return False
        reason = obstacle_to_guessing(self._context)
        if history.wrong_guesses >= _MOST_WRONG_GUESSES:
            reason = "several epochs in a row were cut short or differed from the guess"
        if reason:
            history.has_stopped_guessing = True
            logging.getLogger("ddpsync").warning(
                "ddpsync: prefetch_next_epoch=True keeps the workers of rank %d, but they do not "
                "load across the end of an epoch, because %s.",
                *(self._ranks.global_rank, reason),
            )
        return not reason

    def _indices_to_probe(self) -> list[Any]:
        """Two different ones, from different parts of the order."""
        settings, batches = self._settings, self._tasks.plan.batches
        is_due = (
            settings.check_data and settings.shard and not self._context.history.is_data_checked
        )
        if not is_due or self._ranks.size == 1 or len(batches.indices) < 2:
            return []
        middle, ranks = len(batches.indices) // 2, self._ranks.size
        (first,), others = batches.keys(0, 1), batches.keys(middle, middle + 64)
        if settings.is_contiguous:  # neighbours, or a dataset that reads by file would open several
            others = batches[0] + batches[ranks % len(batches)] + others
        return next(([first, key] for key in others if repr(key) != repr(first)), [])

    def _check_data(self, indices: list[Any]) -> None:
        assert self._results is not None
        loads = [self._results.next()[1].samples or {} for _ in range(2 * len(indices))]
        require_same_samples(self._ranks, indices, loads)
        self._context.history.is_data_checked = True
