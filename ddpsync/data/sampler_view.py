"""`loader.sampler` and `loader.batch_sampler`, as programs and frameworks expect to find them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from ddpsync.errors import ArgumentError


class Share(NamedTuple):
    rank: int
    world_size: int
    is_padded: bool
    is_contiguous: bool


class SamplerView:
    """A rank's share of a sampler. `set_epoch` goes to the loader, and the rest to the sampler."""

    ddpsync_loader: Any  # by which an integration finds a loader inside a wrapper
    _target: Any
    _share: Callable[[], Share]

    def __init__(self, loader: Any, target: Any, share: Callable[[], Share]) -> None:
        vars(self).update(ddpsync_loader=loader, _target=target, _share=share)

    def set_epoch(self, epoch: int) -> None:
        self.ddpsync_loader.set_epoch(epoch)

    def __len__(self) -> int:
        rank, world_size, is_padded, _ = self._share()
        return len(range(0 if is_padded else rank, len(self._target), world_size))

    def __iter__(self) -> Iterator[Any]:
        rank, world_size, _, is_contiguous = self._share()
        if is_contiguous:
            least, extra = divmod(len(self._target), world_size)
            begin = rank * least + min(rank, extra)
            return itertools.islice(self._target, begin, begin + least + (rank < extra))
        return itertools.islice(self._target, rank, None, world_size)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_target":
            raise AttributeError(name)
        value = getattr(self._target, name)
        is_sampler = name in ("sampler", "batch_sampler") and value is not None
        return SamplerView(self.ddpsync_loader, value, self._share) if is_sampler else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


class FixedBatchSampler(BatchSampler):
    """It shows how the loader batches. Changing it would change nothing, so that is refused."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise ArgumentError(
                f"{name} cannot be set on this view. Pass your own BatchSampler as batch_sampler=."
            )
        super().__setattr__(name, value)
