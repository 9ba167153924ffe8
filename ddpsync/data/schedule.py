"""Which epoch comes next, and what each rank does in it. Ranks agree on that once an epoch."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ddpsync.core.arguments import as_integer
from ddpsync.core.ranks import Ranks
from ddpsync.core.spec import Spec
from ddpsync.core.streams import derive_key
from ddpsync.data.plan import Batches, Deal, Plan, Tail, count_own_steps
from ddpsync.data.progress import Progress
from ddpsync.data.sampling import Sampling
from ddpsync.errors import DdpsyncError

# A fresh loader cannot know how long a stream's earlier epochs were, so it starts far beyond them.
_UNKNOWN_EPOCH_STEPS = 2**32

_PLANS_DIFFER = (
    "Either the sampler shards itself (pass shard=False), or it has randomness of its own that "
    "differs between ranks (pass from_rank_zero=True)."
)


@dataclasses.dataclass
class Schedule:
    """A loader's `sampler`: it takes `set_epoch`, as training frameworks expect of one."""

    sampling: Sampling
    spec: Spec | None
    seed: int
    training: bool
    shard: bool
    pad: bool
    from_rank_zero: bool
    accumulate: int
    steps_per_epoch: int | None
    num_workers: int

    _latest: Progress | None = None  # the epoch that was last begun or restored
    _deal: Deal | None = None
    _is_restored: bool = False
    _requested: int | None = None
    _sampled: tuple[Any, Batches] | None = None

    @property
    def is_stream(self) -> bool:
        return isinstance(self.sampling.dataset, IterableDataset)

    # Position

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. A pass that is under way goes on as it is."""
        self._requested = as_integer("epoch", epoch, least=0)

    def upcoming(self) -> Progress:
        """Where the next pass would start."""
        latest, epoch = self._latest, self._requested
        if latest is None:
            return Progress(epoch or 0)
        if epoch is None:
            epoch = latest.epoch + (not self._is_restored or latest.is_finished)
        if epoch == latest.epoch:
            return (
                dataclasses.replace(latest)
                if self._is_restored
                else Progress(epoch, latest.first_step)
            )
        if epoch == latest.epoch + 1 and latest.first_step is not None:
            return Progress(epoch, latest.first_step + self._draws_in(latest.total or latest.done))
        return Progress(epoch)

    def step_of(self, progress: Progress, batch: int) -> int:
        return (progress.first_step or 0) + batch // self.accumulate

    def is_leaving(self, progress: Progress) -> bool:
        return self._requested not in (None, progress.epoch)

    def state_dict(self) -> dict[str, Any]:
        latest = self._latest
        progress = self.upcoming() if latest is None or self.is_leaving(latest) else latest
        return progress.to_state(self.seed, self._shared_length())

    def load_state_dict(self, state: Any) -> None:
        self._latest, self.seed = Progress.from_state(state, self._shared_length())
        self._is_restored, self._requested = True, None

    def _draws_in(self, batches: int) -> int:
        return -(-batches // self.accumulate)

    def _shared_length(self) -> int | None:
        return self.sampling.dataset_length() if self.shard and not self.is_stream else None

    # Length

    def length(self, world_size: int, rank: int) -> int:
        """This rank's number of batches in the upcoming epoch, found without communicating."""
        if self.is_stream:
            if (length := self._stream_length()) is None:
                raise TypeError(
                    "this IterableDataset has no length; steps_per_epoch= would give it one"
                )
            return length
        progress = self.upcoming()
        if progress.plan is None or progress.is_finished:
            return self._full_length(progress.epoch, world_size, rank)
        resumed = progress.done + len(
            Deal(self._resumed(progress, world_size), world_size, rank, self._tail())
        )
        if world_size == progress.world_size and self.sampling.batch_size == progress.batch_size:
            return resumed
        # Lightning cuts every later epoch to this length, so it must not be too short for them.
        return max(resumed, self._full_length(progress.epoch, world_size, rank))

    def _stream_length(self) -> int | None:
        samples, size = self.sampling.dataset_length(), self.sampling.batch_size or 1
        if self.steps_per_epoch or samples is None:
            return self.steps_per_epoch
        return samples // size if self.sampling.drop_last else -(-samples // size)

    def _full_length(self, epoch: int, world_size: int, rank: int) -> int:
        if not self.shard:
            return len(self._batches(epoch, 1))
        return count_own_steps(
            len(self._batches(epoch, world_size)), world_size, rank, self._tail()
        )

    # Planning

    def begin(self, ranks: Ranks) -> tuple[Progress, Deal | None]:
        """Starts the upcoming epoch. A stream has no deal."""
        progress = self.upcoming()
        plan = self._agree(progress, ranks)
        deal = None
        if plan is not None:
            deal = Deal(plan, ranks.size, ranks.rank, self._tail())
            progress.plan, progress.done_before_plan = plan, progress.done
            progress.total = progress.done + deal.steps
            if progress.total == 0:
                raise DdpsyncError(
                    f"epoch {progress.epoch} is empty: drop_last=True leaves none of its "
                    f"{len(plan.batches)} batches for {ranks.size} ranks. Pass drop_last=False."
                )
        if progress.first_step is None:
            progress.first_step = progress.epoch * self._draws_in(progress.total or 0)
        progress.world_size, progress.batch_size = ranks.size, self.sampling.batch_size
        self._latest, self._is_restored, self._requested, self._sampled = (
            progress,
            False,
            None,
            None,
        )
        self._deal = deal
        return progress, deal

    def latest_indices(self) -> Iterator[list[Any]] | None:
        """This rank's batches in the epoch that was begun last."""
        return None if self._deal is None else map(self._deal.indices, range(len(self._deal)))

    def rewound(self) -> "Schedule":
        """A copy before its first epoch. It has samplers of its own, since they may have state."""
        kept = {
            id(self.sampling.dataset): self.sampling.dataset,
            id(self.sampling.cost): self.sampling.cost,
        }
        fresh = dataclasses.replace(self, sampling=copy.deepcopy(self.sampling, kept))
        fresh._latest = fresh._requested = fresh._sampled = None
        return fresh

    def _agree(self, progress: Progress, ranks: Ranks) -> Plan | None:
        is_new = not self.is_stream and progress.plan is None and not progress.is_finished
        gathers_shards = is_new and not self.shard
        takes_first = is_new and self.shard and self.from_rank_zero
        plan: Plan | None = None

        def propose() -> tuple[dict[str, Any], Any]:
            nonlocal plan
            if self.is_stream:
                self._check_stream_resume(progress, ranks.size)
                return self._terms(progress), self._stream_length()
            if gathers_shards:
                return self._terms(progress), self._nonempty_batches(progress.epoch, 1)
            if not progress.is_finished and (ranks.rank == 0 or not takes_first):
                plan = (
                    self._planned(progress, ranks.size)
                    if is_new
                    else self._resumed(progress, ranks.size)
                )
            is_compared = plan is not None and ranks.size > 1 and not takes_first
            return self._terms(progress), plan.digest() if plan and is_compared else None

        terms, offers = zip(*ranks.exchange(propose), strict=True)
        for name in terms[0]:
            fix = (
                "Give every rank's Loader the same dataset, arguments, state and number of passes."
            )
            ranks.require_equal(f"the {name}", [each[name] for each in terms], fix)
        if self.is_stream:
            self._start_stream(progress, list(offers))
            return None
        if gathers_shards:
            _warn_if_uneven([len(shard) for shard in offers])
            return Plan.of_shards(offers)
        ranks.require_equal(f"the plans for epoch {progress.epoch}", offers, _PLANS_DIFFER)
        if takes_first:
            plan, progress.recipe = ranks.share((plan, progress.recipe))
        return plan

    def _terms(self, progress: Progress) -> dict[str, Any]:
        return {
            "dataset lengths": self._shared_length(),
            "positions": f"epoch {progress.epoch}, batch {progress.done}",
            "seeds": self.seed,
            "specs": repr(self.spec),
            "settings": {
                name: getattr(self, name)
                for name in (
                    "training",
                    "shard",
                    "pad",
                    "from_rank_zero",
                    "accumulate",
                    "steps_per_epoch",
                )
            },
        }

    def _tail(self) -> Tail:
        if self.training:
            return "drop" if self.sampling.drop_last else "fill"
        return "fill" if self.pad else "leave"

    def _batches(self, epoch: int, world_size: int) -> Batches:
        """Runs the sampler once an epoch however often it is asked, as samplers have state."""
        count = self.steps_per_epoch and self.steps_per_epoch * world_size
        key = (self.seed, epoch, count, self.sampling.dataset_length())
        if self._sampled is None or self._sampled[0] != key:
            self._sampled = key, self.sampling.batches(self.seed, epoch, count, self.training)
        batches = self._sampled[1]
        if not self.training and batches.size and 0 < len(batches) < world_size:
            # Smaller batches for all ranks are better than filler for some.
            parts = min(world_size, len(batches.indices))
            return Batches(
                batches.indices, None, np.arange(1, parts + 1) * len(batches.indices) // parts
            )
        return batches

    def _nonempty_batches(self, epoch: int, world_size: int) -> Batches:
        batches = self._batches(epoch, world_size)
        if len(batches) == 0:
            raise DdpsyncError(
                f"epoch {epoch} is empty: the dataset has {self.sampling.dataset_length()} "
                "samples and they form no batch. Check the sampler (a generator runs only once) "
                "and drop_last=."
            )
        return batches

    def _planned(self, progress: Progress, world_size: int) -> Plan:
        sampling = self.sampling
        if world_size > 1:
            sampling.refuse_sharded_sampler()
        plan = Plan.of(self._nonempty_batches(progress.epoch, world_size))
        if (
            self.training
            and not (sampling.is_custom or self.steps_per_epoch)
            and sampling.cost is None
        ):
            progress.recipe = sampling.recipe(self.seed, progress.epoch)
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
        costs = self.sampling.costs(plan.batches)
        return (
            plan.balanced(costs, world_size, derive_key(self.seed, "balance", epoch))
            if world_size > 1
            else plan
        )

    # Streams

    def _check_stream_resume(self, progress: Progress, world_size: int) -> None:
        then = (progress.world_size, progress.stream_workers, progress.batch_size)
        now = (world_size, self.num_workers, self.sampling.batch_size)
        if progress.done and not progress.is_finished and then != now:
            raise DdpsyncError(
                "an IterableDataset resumes by reading its epoch again, which takes the same "
                f"(ranks, num_workers, batch_size): the state has {then} and this job {now}. "
                f"Match them, or start the next epoch with set_epoch({progress.epoch + 1})."
            )

    def _start_stream(self, progress: Progress, lengths: list[int | None]) -> None:
        progress.stream_workers = self.num_workers
        if not progress.is_finished:
            progress.total = self.steps_per_epoch
        if progress.first_step is None:
            steps = max(_UNKNOWN_EPOCH_STEPS if n is None else self._draws_in(n) for n in lengths)
            progress.first_step = progress.epoch * steps


def _warn_if_uneven(lengths: list[int]) -> None:
    if min(lengths) != max(lengths):
        warnings.warn(
            f"with shard=False the ranks get from {min(lengths)} to {max(lengths)} batches, and "
            "DDP hangs when one stops early. Pass steps_per_epoch=, or let the Loader shard.",
            stacklevel=2,
        )
