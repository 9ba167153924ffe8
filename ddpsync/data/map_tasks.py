"""The tasks of one rank in a planned epoch."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ddpsync import _C
from ddpsync.core.seeds import derive_seed
from ddpsync.data.failures import TASKS_SHARING_SPARES, choose_spares
from ddpsync.data.plan import Plan
from ddpsync.data.tasks import Task


@dataclasses.dataclass(frozen=True)
class MapTasks:
    """It must not refer to its pass, or dropping that would not stop the workers at once."""

    plan: Plan
    rank: int  # in the plan
    planned_at: int
    numbers: range
    seed: int
    mixes_seed: bool
    dataset_epoch: tuple[int, int] | None
    first_step: int
    accumulate: int
    has_spares: bool
    keeps_batches: bool

    def __iter__(self) -> Iterator[Task]:
        plan, rank, seed, spares = self.plan, self.rank, self.seed, None
        epoch, mixes_seed = self.dataset_epoch, self.mixes_seed
        for number in self.numbers:
            indices, real, place = plan.batch(number - self.planned_at, rank)
            if self.has_spares and (spares is None or number % TASKS_SHARING_SPARES == 0):
                key = derive_seed(seed, "spares", rank, number // TASKS_SHARING_SPARES)
                spares = choose_spares(plan, rank, key, self.keeps_batches)
            step = self.first_step + number // self.accumulate
            noise = _C.random_bits(seed, place % 2**64)
            yield Task(number, indices, step, noise, epoch, mixes_seed, spares, place, real)

    def signature(self) -> dict[str, Any]:
        """Equal for equal tasks."""
        plan = self.plan
        return vars(self) | {"plan": (plan.digest(), plan.first_place, plan.world_size, plan.tail)}
