"""A pass over a map-style dataset, whose batches are planned when it starts."""

import itertools
from collections.abc import Iterator
from typing import Any

from ddpsync import _C
from ddpsync.core.seeds import derive_seed
from ddpsync.data import planner
from ddpsync.data.base_pass import Pass, Received
from ddpsync.data.context import BatchInfo
from ddpsync.data.data_check import Summaries, require_same_samples
from ddpsync.data.fetch import Task
from ddpsync.data.position import Progress, Seeds
from ddpsync.data.workers import Prefetcher


class MapPass(Pass):
    _prefetcher: Prefetcher | None = None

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
        progress = progress._replace(dataset_length=context.shared_length())
        self._progress = self._with_first_step(progress, progress.total or 0)
        self._plan, self._rank = planner.share_of(progress.plans, ranks.rank)
        self._shared_seed = seeds.shared
        self.length = progress.done + self._plan.steps_of(self._rank)
        probed = self._indices_to_probe()
        self._open(probed, is_nested)
        if probed:
            self._check_data(probed)
        return self._progress

    def _receive(self) -> Received:
        assert self._prefetcher is not None
        header, batch = self._prefetcher.next()
        while header.number < 0:
            header, batch = self._prefetcher.next()
        indices, real, place = self._plan.batch(
            header.number - self._progress.planned_at, self._rank
        )
        info = BatchInfo(header.number, len(indices), real, indices, header.seconds)
        return Received(header, batch, info, place)

    def _continue_after_peek(self, has_twin: bool) -> None:
        progress = self._progress
        if has_twin:  # as in zip(loader, loader), which must not pair each sample with itself
            seed = derive_seed(progress.noise_seed or 0, "twin")
            progress = progress._replace(noise_seed=seed)
            if self._is_seeded:
                plans = tuple(plan.shuffled(seed) for plan in progress.plans_left())
                progress = progress._replace(plans=plans, planned_at=progress.done)
            self._progress = progress
            self._plan, _ = planner.share_of(progress.plans, self._ranks.rank)
        if has_twin or self._is_persistent(is_beside_another=False):
            self._close()
            self._open([], is_beside_another=True)

    def _close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None

    def _open(self, probed: list[Any], is_beside_another: bool) -> None:
        progress, workers = self._progress, max(self._context.worker_count, 1)
        if progress.done == self.length and not probed:
            return
        seed, epoch = progress.noise_seed or 0, self._context.sampling.dataset_epoch
        step = self._step_of(progress.done)
        # Workers take turns, so these two rounds give each index to the same worker twice.
        probes: list[Task | None] = [
            Task(0, [index], step, self._shared_seed, epoch, is_probe=True) for index in probed
        ]
        probes += [None] * (-len(probes) % workers)
        # A resumed batch goes to the worker that it would have had.
        skipped = [None] * (progress.done % workers)
        # Persistent workers are seeded once, so their seed cannot depend on the epoch.
        base = self._shared_seed if self._is_persistent(is_beside_another) else seed
        self._prefetcher = self._start_workers(
            itertools.chain(probes, probes, skipped, self._tasks(seed, epoch)),
            derive_seed(base, self._ranks.rank),
            is_beside_another,
        )

    def _tasks(self, seed: int, epoch: tuple[int, int] | None) -> Iterator[Task]:
        # They must not refer to the pass, or dropping it would not stop the workers at once.
        plan, rank, progress = self._plan, self._rank, self._progress
        first_step, accumulate = progress.first_step or 0, self._settings.accumulate

        def task(number: int) -> Task:
            indices, _, place = plan.batch(number - progress.planned_at, rank)
            step, noise = first_step + number // accumulate, _C.random_bits(seed, place % 2**64)
            return Task(number, indices, step, noise, epoch, not progress.is_format_1)

        return map(task, range(progress.done, self.length or 0))

    def _indices_to_probe(self) -> list[Any]:
        """Two different ones, from different parts of the order."""
        settings, batches = self._settings, self._plan.batches
        is_due = (
            settings.check_data and settings.shard and not self._context.history.is_data_checked
        )
        if not is_due or self._ranks.size == 1 or len(batches.indices) < 2:
            return []
        count = len(batches.indices)
        (first,), others = batches.keys(0, 1), batches.keys(count // 2, count // 2 + 64)
        return next(([first, key] for key in others if repr(key) != repr(first)), [])

    def _check_data(self, indices: list[Any]) -> None:
        loads: list[Summaries] = []
        while len(loads) < 2 * len(indices) and self._prefetcher:
            header, _ = self._prefetcher.next()
            if header.number >= 0:
                loads.append(header.samples or {})
        require_same_samples(self._ranks, indices, loads)
        self._context.history.is_data_checked = True
