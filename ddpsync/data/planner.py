"""Makes an epoch's plan, and has the ranks agree on it: one exchange an epoch."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ddpsync.core.ranks import Ranks
from ddpsync.core.seeds import derive_seed
from ddpsync.core.spec import Spec
from ddpsync.data.plan import Batches, Deal, Plan, Tail, count_own_steps
from ddpsync.data.progress import Progress
from ddpsync.data.sampling import Sampling
from ddpsync.data.schedule import Schedule
from ddpsync.errors import DdpsyncError

T = TypeVar("T")

_TERMS_DIFFER = "Give every rank's Loader the same dataset, arguments, state and number of passes."
_PLANS_DIFFER = (
    "Either the sampler shards itself (pass shard=False), or it has randomness of its own that "
    "differs between ranks (pass from_rank_zero=True)."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `Loader` that must be the same on every rank."""

    spec: Spec | None
    training: bool
    shard: bool
    pad: bool
    from_rank_zero: bool
    steps_per_epoch: int | None


class Planner:
    def __init__(self, sampling: Sampling, settings: Settings, schedule: Schedule) -> None:
        self.sampling, self.settings, self.schedule = sampling, settings, schedule
        self.latest_deal: Deal | None = None
        self._sampled: tuple[Any, Batches] | None = None
        self._latest_count = 0
        self._declares_truly = False  # whether the sampler's own length proved right

    def shared_length(self) -> int | None:
        """The dataset's length, if it has to be the same on all ranks."""
        is_shared = self.settings.shard and not self.sampling.is_stream
        return self.sampling.dataset_length() if is_shared else None

    def length(self, world_size: int, rank: int) -> int:
        """This rank's number of batches in the upcoming epoch, found without communicating."""
        progress = self.schedule.upcoming()
        if progress.is_finished:
            return progress.done
        if progress.plan is None:
            return self._full_length(progress, world_size, rank)
        deal = Deal(self._resumed(progress, world_size), world_size, rank, self._tail())
        return progress.done + len(deal)

    def agree(self, progress: Progress, ranks: Ranks, propose: Callable[[], T]) -> list[T]:
        """Returns every rank's proposal, once it is clear that they are at the same point."""
        terms = {
            "dataset lengths": self.shared_length(),
            "positions": f"epoch {progress.epoch}, batch {progress.done}",
            "seeds": self.schedule.seed,
            "specs": repr(self.settings.spec),
            "settings": f"{self.settings}, accumulate={self.schedule.accumulate}",
        }
        offers = ranks.exchange(lambda: (terms, propose()))
        for name in terms:
            ranks.require_equal(f"the {name}", [each[name] for each, _ in offers], _TERMS_DIFFER)
        return [proposal for _, proposal in offers]

    def deal(self, progress: Progress, ranks: Ranks) -> Deal | None:
        """Plans what is left of the epoch, and notes it in `progress`. None if nothing is left."""
        if progress.is_finished:
            self.agree(progress, ranks, lambda: None)
            return None
        is_new, world_size = progress.plan is None, ranks.size if self.settings.shard else 1
        if is_new and self.settings.steps_per_epoch:
            progress.offset = self._offset(progress, world_size)
            progress.end_offset = progress.offset + self._items_an_epoch(world_size)
        plan = (
            self._plan_of_shards(progress, ranks)
            if is_new and not self.settings.shard
            else self._one_plan(progress, ranks)
        )
        deal = Deal(plan, ranks.size, ranks.rank, self._tail())
        progress.plan, progress.total = plan, progress.done + deal.steps
        if progress.total == 0:
            raise DdpsyncError(
                f"epoch {progress.epoch} is empty: drop_last=True leaves none of its "
                f"{len(plan.batches)} batches for {ranks.size} ranks. Pass drop_last=False."
            )
        self.latest_deal, self._sampled = deal, None
        return deal

    def _one_plan(self, progress: Progress, ranks: Ranks) -> Plan:
        takes_first = progress.plan is None and self.settings.from_rank_zero
        made: list[Plan] = []

        def propose() -> str | None:
            if ranks.rank == 0 or not takes_first:
                made.append(
                    (self._resumed if progress.plan else self._planned)(progress, ranks.size)
                )
            return None if takes_first or ranks.size == 1 else made[0].digest()

        digests = self.agree(progress, ranks, propose)
        ranks.require_equal(f"the plans for epoch {progress.epoch}", digests, _PLANS_DIFFER)
        if takes_first:
            made, progress.recipe = ranks.share((made, progress.recipe))
            self._latest_count = len(made[0].batches)
        return made[0]

    def _plan_of_shards(self, progress: Progress, ranks: Ranks) -> Plan:
        """Each rank learns all shards, so that any rank's state can resume them all."""
        shards = self.agree(progress, ranks, lambda: self._nonempty_batches(progress, 1))
        fewest, most = min(map(len, shards)), max(map(len, shards))
        if fewest != most:
            warnings.warn(
                f"with shard=False the ranks get from {fewest} to {most} batches, and DDP hangs "
                "when one stops early. Pass steps_per_epoch=, or let the Loader shard.",
                stacklevel=2,
            )
        return Plan.of_shards(shards)

    def _tail(self) -> Tail:
        if self.settings.training:
            return "drop" if self.sampling.drop_last else "fill"
        return "fill" if self.settings.pad else "leave"

    def _full_length(self, progress: Progress, world_size: int, rank: int) -> int:
        if not self.settings.shard:
            world_size, rank = 1, 0
        if self.schedule.is_between_epochs and self._latest_count:
            # Running the sampler now would miss what the user changes before the next epoch.
            declared = self.sampling.declared_batches() if self._declares_truly else None
            count = declared or self._latest_count
        else:
            count = len(self._batches(progress, world_size))
        return count_own_steps(count, world_size, rank, self._tail())

    def _items_an_epoch(self, world_size: int) -> int:
        return (self.settings.steps_per_epoch or 0) * world_size * (self.sampling.batch_size or 1)

    def _offset(self, progress: Progress, world_size: int) -> int:
        return (
            progress.epoch * self._items_an_epoch(world_size)
            if progress.offset is None
            else progress.offset
        )

    def _batches(self, progress: Progress, world_size: int) -> Batches:
        """Runs the sampler once an epoch however often it is asked, as samplers have state."""
        steps, training = self.settings.steps_per_epoch, self.settings.training
        offset = self._offset(progress, world_size) if steps and training else None
        request = (self.schedule.seed, progress.epoch, steps and steps * world_size, offset)
        key = (request, self.sampling.dataset_length())
        if self._sampled is None or self._sampled[0] != key:
            self._sampled = key, self.sampling.batches(*request)
        batches = self._sampled[1]
        self._latest_count = len(batches)
        self._declares_truly = not steps and self.sampling.declared_batches() == len(batches)
        if not training and batches.size and 0 < len(batches) < world_size:
            # Smaller batches for all ranks are better than filler for some.
            parts = min(world_size, len(batches.indices))
            return Batches(
                batches.indices, None, np.arange(1, parts + 1) * len(batches.indices) // parts
            )
        return batches

    def _nonempty_batches(self, progress: Progress, world_size: int) -> Batches:
        batches = self._batches(progress, world_size)
        if len(batches) == 0:
            raise DdpsyncError(
                f"epoch {progress.epoch} is empty: the dataset has "
                f"{self.sampling.dataset_length()} samples and they form no batch. Check the "
                "sampler (a generator runs only once) and drop_last=."
            )
        return batches

    def _planned(self, progress: Progress, world_size: int) -> Plan:
        sampling, settings = self.sampling, self.settings
        if world_size > 1 and (sharded := sampling.sharded_sampler()):
            raise DdpsyncError(
                f"{type(sharded).__name__} shards itself over {sharded.num_replicas} ranks, and "
                "sharding it again would drop data. Remove it, or pass shard=False."
            )
        plan = Plan.of(self._nonempty_batches(progress, world_size))
        if (
            settings.training
            and not (sampling.is_custom or settings.steps_per_epoch)
            and sampling.cost is None
        ):
            progress.recipe = sampling.recipe(self.schedule.seed, progress.epoch)
        return self._balanced(plan, progress.epoch, world_size)

    def _resumed(self, progress: Progress, world_size: int) -> Plan:
        """Fits the rest of a restored plan to today's batch size and number of ranks."""
        plan, size = progress.plan, self.sampling.batch_size
        assert plan is not None
        if size and progress.batch_size and size != progress.batch_size:
            plan, progress.recipe = plan.recut(size), None
        elif world_size == progress.world_size:
            return plan
        if self.sampling.cost is not None:
            progress.recipe = None
        return self._balanced(plan.without_gaps(), progress.epoch, world_size)

    def _balanced(self, plan: Plan, epoch: int, world_size: int) -> Plan:
        if self.sampling.cost is None:
            return plan
        costs, key = (
            self.sampling.costs(plan.batches),
            derive_seed(self.schedule.seed, "balance", epoch),
        )
        return plan.balanced(costs, world_size, key) if world_size > 1 else plan
