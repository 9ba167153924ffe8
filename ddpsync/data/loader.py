"""`Loader`: torch's `DataLoader` made right for many ranks."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Literal, NamedTuple

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, graph_settings
from typing_extensions import TypeVar

from ddpsync import _torch_private
from ddpsync.core.arguments import Device, as_integer, as_seed
from ddpsync.core.launch import launched_world_size
from ddpsync.core.ranks import ALONE, Group
from ddpsync.core.spec import Spec
from ddpsync.data import planner, state
from ddpsync.data.context import BatchInfo, Context, History
from ddpsync.data.costs import Cost
from ddpsync.data.depth import USUAL_DEPTH
from ddpsync.data.failures import Failure
from ddpsync.data.fetch import Fetcher
from ddpsync.data.map_pass import MapPass
from ddpsync.data.plan import Tail
from ddpsync.data.position import Position
from ddpsync.data.sampler_view import FixedBatchSampler, SamplerView, Share
from ddpsync.data.sampling import Sampling
from ddpsync.data.settings import Settings
from ddpsync.data.stream_pass import StreamPass, stream_length
from ddpsync.data.workers import WorkerOptions, Workers
from ddpsync.errors import ArgumentError, DdpsyncError

Sample = TypeVar("Sample", covariant=True, default=Any)

_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")
_TORCH_OPTIONS = WorkerOptions._fields[: WorkerOptions._fields.index("persistent_workers") + 1]


class Inspection(NamedTuple):
    """A loader as `audit` needs it."""

    copy: "Loader"  # starts from the first epoch, and leaves the original as it is
    covers_dataset: bool  # whether an epoch is meant to
    shares_one_plan: bool
    latest_indices: Callable[[], Iterator[list[Any]] | None]  # of the copy's latest epoch


class Loader(Generic[Sample]):
    """Shards any sampler over the ranks, resumes exactly, and moves each batch in one pass.

    It is deliberately not a `DataLoader`, so that frameworks do not shard it again.

    Args:
        dataset: A map-style dataset that is the same on all ranks, or an `IterableDataset` that
            takes its own share.
        batch_size: The samples in a batch of one rank. `None` delivers single samples.
        shuffle: Whether each epoch has a new random order.
        sampler: The order of all ranks together. It must not shard, unless `shard=False`.
        batch_sampler: The same for whole batches of indices.
        num_workers: The processes that load for this rank.
        collate_fn: Makes a batch of a list of samples.
        pin_memory: Whether to copy batches to pinned memory. `device=` makes that needless.
        drop_last: Whether to drop a last step that is not full on all ranks.
        timeout: The seconds to wait for a worker's batch, or 0 for no limit. With `max_failures`,
            the seconds that one sample may take.
        worker_init_fn: Called with its number in each worker.
        multiprocessing_context: How workers are started.
        generator: Where the seed is drawn, in place of torch's global generator.
        prefetch_factor: Fixes the batches that each worker loads ahead. Without it that starts at
            2, and grows if slow samples make the step wait.
        persistent_workers: Whether workers last from one epoch to the next.
        pin_memory_device: The device that `pin_memory` pins for.
        in_order: Has no effect. Batches always arrive in order.
        spec: Draws the shared properties of each step, and trims the batch to their count.
        training: If false, no sample is repeated, `gather` works, and properties take their
            `evaluate=` values.
        seed: Seeds the shuffle and the random numbers that samples draw while they load. Without
            it, the first rank draws one from torch's generator.
        device: Where batches are delivered.
        cost: One number for each sample, or a function of a batch's indices. Batches of like cost
            then share a step.
        accumulate: How many batches in a row share one draw of the spec.
        steps_per_epoch: The batches of a rank in each epoch. In training, each epoch goes on where
            the last one stopped.
        pad: Whether evaluation gives all ranks the same number of steps, with filler if need be.
        shard: If false, this rank gets all that its sampler yields. With `"contiguous"` it gets
            one stretch of the order, which suits datasets that read file by file.
        from_rank_zero: Whether to use the first rank's order, for a sampler that has randomness of
            its own.
        check_data: Whether to make sure that sharding and resuming lose no data.
        max_failures: How many samples may raise, kill their worker or exceed `timeout` on one rank
            in one epoch of training. Each is logged, listed in `failures` and replaced.
        prefetch_bytes: The most shared memory for batches from workers. The default is a quarter
            of the free memory, divided among this machine's ranks.
        prefetch_next_epoch: Whether to keep the workers and have them load across the end of an
            epoch. It declares that the dataset changes only through its `set_epoch`.
        group: The data-parallel ranks, as a process group or a one-dimensional `DeviceMesh`. The
            default is all of them.

    >>> [batch.tolist() for batch in Loader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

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
        seed: int | None = None,
        device: Device | None = None,
        cost: Cost | None = None,
        accumulate: int = 1,
        steps_per_epoch: int | None = None,
        pad: bool = False,
        shard: bool | Literal["contiguous"] = True,
        from_rank_zero: bool = False,
        check_data: bool = True,
        max_failures: int = 0,
        prefetch_bytes: int | None = None,
        prefetch_next_epoch: bool = False,
        group: Group = None,
    ) -> None:
        if isinstance(dataset, IterDataPipe):
            dataset, shuffle = graph_settings.apply_shuffle_settings(dataset, shuffle), None
        dataset = _torch_private.picklable_pipe(dataset)
        _check_arguments(dataset, batch_size, shuffle, sampler, batch_sampler, cost, shard, spec)
        self._is_batched = batch_sampler is not None or batch_size is not None
        if batch_sampler is None and batch_size is not None:
            batch_size = as_integer("batch_size", batch_size, least=1)
        else:
            batch_size = None
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.num_workers = as_integer("num_workers", num_workers, least=0)
        self.collate_fn = collate_fn or (
            data.default_collate if self._is_batched else data.default_convert
        )
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.multiprocessing_context, self.generator = multiprocessing_context, generator
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.in_order, self.device = in_order, device
        self.max_failures, self.prefetch_bytes = max_failures, prefetch_bytes
        self.prefetch_next_epoch = prefetch_next_epoch
        try:
            DataLoader([], **{name: getattr(self, name) for name in _TORCH_OPTIONS})  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise ArgumentError(str(error)) from None

        if training:
            tail = Tail.DROP if drop_last else Tail.REPEAT
        else:
            tail = Tail.PAD if pad else Tail.LEAVE
        if steps_per_epoch is not None:
            steps_per_epoch = as_integer("steps_per_epoch", steps_per_epoch, least=1)
        self.settings = Settings(
            spec=spec,
            training=bool(training),
            seed=None if seed is None else as_seed(seed),
            accumulate=as_integer("accumulate", accumulate, least=1),
            steps_per_epoch=steps_per_epoch,
            tail=tail,
            shard=bool(shard),
            is_contiguous=shard == "contiguous",
            from_rank_zero=bool(from_rank_zero),
            check_data=bool(check_data),
        )
        generator_seed = generator.initial_seed() if generator and seed is not None else 0
        self._sampling = Sampling(
            dataset, bool(shuffle), sampler, batch_sampler, generator_seed, bool(training)
        )
        self._cost, self._group = cost, group
        self._workers, self._history = Workers(self._worker_options()), History()
        self.position = Position(self.settings.accumulate)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("spec", "training", *_FIXED) and "position" in vars(self):
            raise ArgumentError(f"{name} cannot be set after the Loader is built. Build another.")
        super().__setattr__(name, value)

    @property
    def spec(self) -> Spec | None:
        return self.settings.spec

    @property
    def training(self) -> bool:
        return self.settings.training

    @property
    def failures(self) -> list[Failure]:
        """The samples that have failed on this rank in its latest epoch, under `max_failures`."""
        return list(self._history.failures.entries.values())

    @property
    def sampler(self) -> Any:
        sampling = self._sampling
        if sampling.sampler is not None and not sampling.yields_batches:
            return self._view(sampling.sampler)
        kind = data.RandomSampler if sampling.shuffle else data.SequentialSampler
        return self._view(kind(self.dataset))

    @property
    def batch_sampler(self) -> Any:
        if self._sampling.yields_batches:
            return self._view(self._sampling.sampler)
        return self.batch_size and FixedBatchSampler(self.sampler, self.batch_size, self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. Without it, each pass is the epoch after the last.

        Args:
            epoch: The dataset and the samplers receive it when that pass starts.
        """
        self.position.request(as_integer("epoch", epoch, least=0))
        self._sampling.hand_over_samplers()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received. It is the same on every rank."""
        progress = self.position.to_save()._replace(
            dataset_length=self._sampling.shared_length(self.settings.shard)
        )
        own_states = progress.states_after or (self._sampling.own_states(),)
        saved = state.State(progress, self.position.seeds, own_states)
        return state.encode(saved, self.drop_last, keeps_done=bool(self.max_failures))

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        """Has the next pass finish the state's epoch, on any number of ranks.

        Args:
            state_dict: What `state_dict()` gave on any rank.
            strict: If false, a state from between two epochs may be of another dataset.
        """
        context = self._context()
        progress, seeds, own_states = state.decode(
            state_dict, context.layout(1), self.settings.shard
        )
        # Such a dataset has its length only once it is in its epoch, and is checked then.
        may_change = self._sampling.changes_by_epoch or any(
            "dataset" in each for each in own_states
        )
        if strict and not may_change:
            planner.require_same_dataset(progress, context.shared_length())
        ranks = context.ranks(needs_others=False)
        is_ours = len(own_states) in (1, ranks.size)
        self._sampling.load_own_states(own_states[ranks.rank % len(own_states)] if is_ours else {})
        self._history.stream = None
        if any("dataset" in each for each in own_states):  # kept workers have its old state
            self._history.forecast = None
            self._workers.restart()
        self.position.restore(progress, seeds)

    def current_properties(self) -> dict[str, Any]:
        """The properties of the batch that this loader has delivered last, as Python values."""
        if not (self.latest_batches and (properties := self.latest_batches[-1].properties)):
            raise DdpsyncError("this Loader has no spec=, or has not delivered a batch yet.")
        return properties()

    def gather(self, values: Any) -> Any:
        """Returns all ranks' results in the sampler's order, without filler. Every rank calls it.

        Args:
            values: A tensor, array or list with an entry for each sample that this rank has
                received in its latest pass.
        """
        if self.training and not self.settings.tail.evaluates:
            raise DdpsyncError("gather() is for evaluation. Build the Loader with training=False.")
        if not self.settings.communicates and self._sampling.sharded_sampler():
            raise DdpsyncError(
                "with shard=False, gather() has only this rank's results. Remove the "
                "DistributedSampler and let the Loader shard."
            )
        return self._history.sample_order.gather(values, self._context().ranks())

    def __len__(self) -> int:
        """This rank's number of batches in the epoch that is under way, or else in the next."""
        running = self.position.running()
        if running is not None and running.length is not None:
            return int(running.length)
        context, (rank, world_size) = self._context(), self._place()
        if self.is_stream:
            return stream_length(context, world_size)
        self.position.suggest(self._sampling.chosen_epoch())
        return planner.length(context, self.position.upcoming(), world_size, rank)

    def __iter__(self) -> Iterator[Any]:
        return (StreamPass if self._sampling.is_stream else MapPass)(self._context())

    def __getstate__(self) -> dict[str, Any]:
        """Even a shallow copy has a position of its own."""
        own = {"position": copy.copy(self.position), "_sampling": copy.copy(self._sampling)}
        return vars(self) | own | {"_workers": copy.copy(self._workers), "_history": History()}

    # For the rest of ddpsync

    @property
    def is_stream(self) -> bool:
        return self._sampling.is_stream

    @property
    def samplers(self) -> list[Any]:
        """The user's own."""
        return self._sampling.samplers()

    @property
    def latest_batches(self) -> Sequence[BatchInfo]:
        return self._history.latest

    def set_tail(self, tail: Tail) -> None:
        """For a framework that has its own needs of the last step."""
        self.settings = dataclasses.replace(self.settings, tail=tail)

    def inspect(self, dataset: Any) -> Inspection:
        """Its copy reads `dataset`, which stands in for this loader's."""
        twin = copy.copy(self)
        vars(twin).update(
            dataset=dataset,
            device=None,
            persistent_workers=False,
            prefetch_next_epoch=False,
            settings=dataclasses.replace(self.settings, check_data=False),
            position=Position(self.settings.accumulate),
            _sampling=self._sampling.copy_for(dataset),
        )

        def latest_indices() -> Iterator[list[Any]] | None:
            if not (progress := twin.position.progress) or not progress.plans:
                return None
            plan, rank = planner.share_of(progress.plans, twin._place()[0])
            return (plan.batch(step, rank).indices for step in range(plan.steps_of(rank)))

        return Inspection(
            twin,
            covers_dataset=self.settings.steps_per_epoch is None,
            shares_one_plan=self._sampling.shared_length(self.settings.shard) is not None,
            latest_indices=latest_indices,
        )

    def _view(self, sampler: Any) -> SamplerView:
        return SamplerView(self, sampler, self._share)

    def _share(self) -> Share:
        rank, world_size = self._place() if self.settings.shard else (0, 1)
        return Share(rank, world_size, self.settings.tail.repeats, self.settings.is_contiguous)

    def _place(self) -> tuple[int, int]:
        ranks = self._context().ranks(needs_others=False)
        is_early = ranks is ALONE and self.settings.communicates  # the group may come later
        return ranks.rank, launched_world_size() if is_early else ranks.size

    def _worker_options(self) -> WorkerOptions:
        options = WorkerOptions(*(getattr(self, name) for name in WorkerOptions._fields))
        limit = as_integer("max_failures", options.max_failures, least=0)
        if limit and isinstance(self.dataset, IterableDataset):
            raise ArgumentError(
                "max_failures= needs a map-style dataset, since an IterableDataset cannot go on "
                "after it has raised. Catch the errors in its __iter__."
            )
        budget: Any = options.prefetch_bytes
        if isinstance(budget, float) and budget.is_integer():  # such as 8e9
            budget = int(budget)
        if budget is not None:
            budget = as_integer("prefetch_bytes", budget, 0, 2**62)
        if (
            isinstance(self.dataset, IterableDataset)
            and (options.persistent_workers or options.prefetch_next_epoch)
            and not self.settings.carries_on
        ):
            # Such a stream may go on where a break has left it, and loses what was read ahead.
            options = options._replace(prefetch_factor=options.prefetch_factor or USUAL_DEPTH)
        return options._replace(max_failures=limit, prefetch_bytes=budget)

    def _context(self) -> Context:
        """Attributes may be assigned between passes, as on a `DataLoader`."""
        if (options := self._worker_options()) != self._workers.options:
            self._workers, self._history.forecast = Workers(options), None
        settings = self.settings
        fetcher = Fetcher(
            self.dataset,
            self.batch_size,
            self._is_batched,
            self.drop_last,
            self.collate_fn,
            self.worker_init_fn,
            settings.spec,
            settings.training,
            tracks_rows=not settings.training or settings.tail.evaluates,
            receivers=self._sampling.dataset_receivers,
        )
        return Context(
            settings=settings,
            sampling=self._sampling,
            position=self.position,
            history=self._history,
            fetcher=fetcher,
            workers=self._workers,
            cost=self._cost,
            generator=self.generator,
            device=self.device,
            group=self._group,
        )


def _check_arguments(
    dataset: Any,
    batch_size: Any,
    shuffle: Any,
    sampler: Any,
    batch_sampler: Any,
    cost: Any,
    shard: Any,
    spec: Any,
) -> None:
    is_stream = isinstance(dataset, IterableDataset)
    orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
    if orders > 1:
        raise ArgumentError("shuffle=, sampler= and batch_sampler= exclude each other. Pass one.")
    if batch_sampler is not None and batch_size not in (1, None):
        raise ArgumentError("batch_sampler= sizes the batches itself. Leave out batch_size=.")
    if is_stream and orders:
        raise ArgumentError("an IterableDataset orders itself. Leave out shuffle= and samplers.")
    if isinstance(shard, str) and shard != "contiguous":
        raise ArgumentError(f'shard must be True, False or "contiguous", not {shard!r}.')
    if is_stream and shard == "contiguous":
        raise ArgumentError('an IterableDataset takes its own share. Leave out shard="contiguous".')
    if cost is not None and (is_stream or not shard or shard == "contiguous"):
        raise ArgumentError("cost= needs a map-style dataset and shard=True.")
    if not isinstance(spec, Spec | None):
        raise ArgumentError(f"spec must be a ddpsync.Spec, not {spec!r}.")
