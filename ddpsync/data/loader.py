"""`Loader`: torch's `DataLoader` made right for many ranks."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpsync import _lightning_private as lightning
from ddpsync.core.arguments import Device, as_device, as_integer, as_seed
from ddpsync.core.launch import launched_world_size
from ddpsync.core.ranks import ALONE, Group, Ranks
from ddpsync.core.spec import Spec
from ddpsync.core.sync import sync_and_trim
from ddpsync.data.fetch import Fetcher
from ddpsync.data.gather import Receipts
from ddpsync.data.passes import Pass, PlannedPass, StreamPass, stream_length
from ddpsync.data.planner import Planner, Settings
from ddpsync.data.sampling import Cost, Sampling
from ddpsync.data.schedule import Schedule
from ddpsync.data.workers import Workers
from ddpsync.errors import DdpsyncError


class Loader:
    """Shards any sampler over the ranks, resumes exactly, and moves each batch in one pass.

    It takes `DataLoader`'s arguments, and is deliberately not one, so that Lightning and Accelerate
    leave it alone. docs/api.md describes the others.

    >>> [batch.tolist() for batch in Loader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    batch_sampler = None  # Lightning expects one beside `sampler`, which here stands for both

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        spec: Spec | None = None,
        training: bool = True,
        seed: int = 0,
        device: Device | None = None,
        cost: Cost | None = None,
        accumulate: int = 1,
        steps_per_epoch: int | None = None,
        pad: bool = False,
        shard: bool = True,
        from_rank_zero: bool = False,
        group: Group = None,
    ) -> None:
        is_stream = isinstance(dataset, IterableDataset)
        orders = [bool(shuffle), sampler is not None, batch_sampler is not None]
        for is_wrong, problem in [
            (
                sum(orders) > 1,
                "shuffle=, sampler= and batch_sampler= exclude each other. Pass one.",
            ),
            (
                orders[2] and batch_size not in (1, None),
                "batch_sampler= sizes the batches itself. Leave out batch_size=.",
            ),
            (
                is_stream and any(orders),
                "an IterableDataset orders itself. Leave out shuffle= and samplers.",
            ),
            (
                cost is not None and (is_stream or not shard),
                "cost= needs a map-style dataset and shard=True.",
            ),
            (not in_order, "in_order=False would give the ranks different steps. Leave it out."),
            (not isinstance(spec, Spec | None), f"spec must be a ddpsync.Spec, not {spec!r}."),
        ]:
            if is_wrong:
                raise DdpsyncError(problem)
        self.dataset = dataset
        self.batch_size = (
            None
            if orders[2] or batch_size is None
            else as_integer("batch_size", batch_size, least=1)
        )
        self.num_workers = as_integer("num_workers", num_workers, least=0)
        self.spec = spec
        self.training = training
        self._device = device
        self._group = group
        self._options: dict[str, Any] = {
            "num_workers": self.num_workers,
            "pin_memory": pin_memory and device is None,
            "pin_memory_device": pin_memory_device,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
        }
        try:
            DataLoader([], **self._options)  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise DdpsyncError(str(error)) from None

        generator_seed = generator.initial_seed() if generator else 0
        sampling = Sampling(
            dataset,
            self.batch_size,
            orders[0],
            sampler,
            batch_sampler,
            drop_last,
            generator_seed,
            cost,
        )
        if steps_per_epoch is not None:
            steps_per_epoch = as_integer("steps_per_epoch", steps_per_epoch, least=1)
        settings = Settings(
            spec, bool(training), shard, pad and not training, from_rank_zero, steps_per_epoch
        )
        self.sampler = Schedule(as_seed(seed), as_integer("accumulate", accumulate, least=1))
        self.planner = Planner(sampling, settings, self.sampler)
        is_batched = orders[2] or batch_size is not None
        self._fetcher = Fetcher(
            dataset,
            self.batch_size,
            is_batched,
            drop_last,
            collate_fn,
            worker_init_fn,
            spec,
            training,
        )
        # Workers cannot broadcast, and those of a stream do not know the step.
        self._syncs_late = bool(spec and (spec.broadcast_names or (is_stream and self.num_workers)))
        self._workers = Workers(self._options)
        self._running: Pass | None = None
        self._receipts = Receipts()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. Without it, each pass is the epoch after the last."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received. It is the same on every rank."""
        return self.sampler.state(self.planner.shared_length())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Has the next pass finish the state's epoch, on any number of ranks."""
        self.sampler.restore(state, self.planner.shared_length())
        self._running = None

    def gather(self, values: Any) -> Any:
        """Takes a result for each sample of this rank's pass. Returns all, in sampler order."""
        if self.training:
            raise DdpsyncError("gather() is for evaluation. Build the Loader with training=False.")
        if not self._communicates() and self.planner.sampling.sharded_sampler():
            raise DdpsyncError(
                "with shard=False, gather() has only this rank's results. Remove the "
                "DistributedSampler and let the Loader shard."
            )
        return self._receipts.gather(values, self._ranks())

    def __len__(self) -> int:
        """This rank's number of batches in the epoch that is under way, or else in the next."""
        running = self._running
        if running and running.length and not self.sampler.is_leaving(running.progress):
            return running.length
        ranks = self._ranks(needs_others=False)
        is_early = ranks is ALONE and self._communicates()  # the process group may come later
        world_size = launched_world_size() if is_early else ranks.size
        if self.planner.sampling.is_stream:
            # Training ends with the shortest shard, which this rank cannot know.
            is_known = self.planner.settings.steps_per_epoch or not self.training or world_size == 1
            if not is_known or (length := stream_length(self.planner)) is None:
                raise TypeError(
                    "this IterableDataset's epoch has no known length; steps_per_epoch= gives it "
                    "one"
                )
            return length
        return self.planner.length(world_size, ranks.rank)

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing before its first `next`, so an unused iterator changes nothing.
        if (epoch := lightning.epoch_of_peek(self.sampler)) is not None:
            twin = self.rehearsal(self.dataset)
            twin._device = self._device
            twin.set_epoch(epoch)
            yield from twin
            return
        device = None if self._device is None else as_device(self._device)

        def finish(batch: Any, step: int) -> Any:
            if not self._syncs_late:
                return batch
            return sync_and_trim(
                batch,
                self.spec,
                step=step,
                training=self.training,
                device=device,
                group=self._group,
            )

        self._ranks().suggest_device(device)
        kind = StreamPass if self.planner.sampling.is_stream else PlannedPass
        current = kind(self.planner, self._ranks(), self.num_workers, finish)
        self._running, self._receipts = current, current.receipts
        try:
            self.sampler.reserve = lightning.begin_pass()
            current.start(self._workers, self._fetcher, None if self._syncs_late else device)
            yield from current
            self.sampler.reserve = 0
        finally:
            current.close()
            if self._running is current:
                self._running = None

    def rehearsal(self, dataset: Any) -> "Loader":
        """A fresh copy that reads `dataset`. Running it leaves this one as it is."""
        twin = copy.copy(self)
        twin.sampler = Schedule(self.sampler.seed, self.sampler.accumulate)
        twin.planner = Planner(
            self.planner.sampling.detached(), self.planner.settings, twin.sampler
        )
        twin._fetcher = dataclasses.replace(self._fetcher, dataset=dataset)
        twin._options = self._options | {"persistent_workers": False}
        twin._workers = Workers(twin._options)
        twin._device = twin._running = None
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def _communicates(self) -> bool:
        return self.training or self.planner.settings.shard

    def _ranks(self, needs_others: bool = True) -> Ranks:
        return Ranks.of(self._group, needs_others=needs_others) if self._communicates() else ALONE
