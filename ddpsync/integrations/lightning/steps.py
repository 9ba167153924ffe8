"""A step on a loader's batch: its properties, its filler, and whether all ranks have one."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

from ddpsync import _torch_private
from ddpsync.core.loading import Properties
from ddpsync.core.ranks import Ranks
from ddpsync.data.loader import Loader
from ddpsync.data.plan import Tail
from ddpsync.data.sampling import known_length
from ddpsync.errors import DdpsyncError
from ddpsync.integrations.lightning.internals import loader_in, loaders_in


def properties_at_step(trainer: Any) -> list[Properties | None]:
    """Those of the batches that the step is on. Lightning may have read the next ones already."""
    loop = trainer._active_loop
    if loop is None or loop._combined_loader is None:
        return []
    iterables = loop._combined_loader.flattened
    histories = [list(each.latest_batches) for each in loaders_in(iterables)]
    ahead = getattr(loop._data_fetcher, "batches", [])
    if not trainer.training:  # evaluation takes its loaders one after the other
        histories = [sorted(itertools.chain(*histories), key=lambda info: info.received_at)]
        ahead = [each for each in ahead if loader_in(iterables[each[2]]) is not None]
    return [infos[-1 - len(ahead)].properties for infos in histories if len(infos) > len(ahead)]


class Step:
    """One training or evaluation step on a batch of a `Loader`."""

    def __init__(self, loader: Loader, number: int) -> None:
        self._loader, self._number = loader, number
        info = next(
            (each for each in reversed(loader.latest_batches) if each.number == number), None
        )
        self.weight = info.real / info.size if info and info.size else 1.0
        self._is_last: bool | None = None  # set only if the ranks may end at different steps
        self._collectives: int | None = None

    def start_evaluating(self, model: Any, most_batches: float) -> None:
        if self.weight == 0:
            warnings.warn(
                "this rank evaluates a batch of filler, so that it keeps step with the others. "
                "self.log(sync_dist=True) and Loader.gather leave it out, but a torchmetrics "
                "metric or results that you collect will count it. Pass those through gather().",
                stacklevel=2,
            )
        loader = self._loader
        if loader.settings.tail is not Tail.LEAVE or Ranks.of(None, needs_others=False).size == 1:
            return
        length, progress = known_length(loader), loader.position.current()
        has_ended = progress.is_finished if length is None else self._number + 1 >= length
        self._is_last = has_ended or self._number + 1 >= most_batches
        # DDP's first forward sends its buffers, and every rank has a first batch.
        if not getattr(model, "will_sync_module_buffers", bool)():
            self._collectives = _torch_private.collectives_so_far()

    def end(self) -> None:
        if (
            self._collectives is not None
            and self._collectives != _torch_private.collectives_so_far()
        ):
            self._require_equal_steps()

    def log(
        self, results: Any, update: Callable[..., None], key: str, value: Any, batch_size: float
    ) -> None:
        metric = results[key]
        if metric.is_tensor and metric.meta.sync.should and not metric.meta.sync.rank_zero_only:
            if metric.meta.on_step:
                self._require_equal_steps()
            if metric.meta.is_mean_reduction:
                # Lightning averages this count over the ranks, and would round an integer down.
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)
                batch_size *= self.weight
            elif metric.meta.is_sum_reduction and self.weight == 0:
                value = value * 0
        update(key, value, batch_size)

    def _require_equal_steps(self) -> None:
        """This step communicates, so all ranks are in it, and the next would wait for them all."""
        is_last, self._is_last = self._is_last, None
        if is_last is None:
            return
        ranks = Ranks.of(None)
        if 0 < (ending := ranks.count(is_last)) < ranks.size:
            raise DdpsyncError(
                f"{ending} of {ranks.size} ranks have no batch after step {self._number}, but the "
                "step communicates, as self.log(on_step=True, sync_dist=True), all_gather and FSDP "
                "do. The others would hang. Build the Loader with pad=True."
            )
