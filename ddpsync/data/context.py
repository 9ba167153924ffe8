"""What a loader hands to each of its passes."""

import collections
import dataclasses
from typing import Any, NamedTuple

import torch

from ddpsync.core.arguments import Device
from ddpsync.core.loading import Properties
from ddpsync.core.ranks import ALONE, Group, Ranks
from ddpsync.data.costs import Cost
from ddpsync.data.failures import FailureLog
from ddpsync.data.fetch import Fetcher
from ddpsync.data.forecast import Forecast
from ddpsync.data.gather import SampleOrder
from ddpsync.data.plan import Layout
from ddpsync.data.position import Position
from ddpsync.data.sampling import Sampling
from ddpsync.data.settings import Settings
from ddpsync.data.stream_reader import StreamReader
from ddpsync.data.workers import Workers


class BatchInfo(NamedTuple):
    number: int  # within this rank's epoch
    size: int
    real: int  # how many of its samples, from the first, are not filler
    indices: list[Any] | None  # a stream has none
    seconds: float  # that it took to load
    received_at: float
    properties: Properties | None  # None without a spec


@dataclasses.dataclass
class History:
    """What outlasts a pass, besides the position."""

    is_data_checked: bool = False
    stream: StreamReader | None = None  # with steps_per_epoch
    forecast: Forecast | None = None  # with prefetch_next_epoch
    wrong_guesses: int = 0  # in a row
    has_stopped_guessing: bool = False
    failures: FailureLog = dataclasses.field(default_factory=FailureLog)
    sample_order: SampleOrder = dataclasses.field(default_factory=SampleOrder)
    # A framework may have read one batch ahead of its step.
    latest: collections.deque[BatchInfo] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=2)
    )


@dataclasses.dataclass(frozen=True)
class Context:
    settings: Settings
    sampling: Sampling
    position: Position
    history: History
    fetcher: Fetcher
    workers: Workers
    cost: Cost | None
    generator: torch.Generator | None
    device: Device | None
    group: Group

    @property
    def worker_count(self) -> int:
        return self.workers.options.num_workers

    @property
    def keeps_workers(self) -> bool:
        options = self.workers.options
        return bool(
            options.persistent_workers or (options.prefetch_next_epoch and self.worker_count)
        )

    @property
    def replaces_failures(self) -> bool:
        return bool(self.workers.options.max_failures) and not self.fetcher.tracks_rows

    def ranks(self, needs_others: bool = True) -> Ranks:
        if not self.settings.communicates:
            return ALONE
        return Ranks.of(self.group, needs_others=needs_others)

    def layout(self, world_size: int) -> Layout:
        fetcher, settings = self.fetcher, self.settings
        size = None if self.sampling.yields_batches else fetcher.batch_size or 1
        return Layout(world_size if settings.shard else 1, size, fetcher.drop_last, settings.tail)

    def shared_length(self) -> int | None:
        return self.sampling.shared_length(self.settings.shard)
