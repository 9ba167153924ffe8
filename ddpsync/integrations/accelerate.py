"""Hugging Face Accelerate, through `prepare`."""

from collections.abc import Iterator
from typing import Any

from ddpsync.data.loader import Loader
from ddpsync.data.plan import Tail

_END = object()


def prepare(accelerator: Any, *objects: Any) -> Any:
    """Takes the place of `accelerator.prepare` in a program that uses a `Loader`.

    Each `Loader` comes back ready for `gather_for_metrics`, `accumulate` and `save_state`.
    Schedulers advance once a step, since `len(loader)` already counts one rank's steps.

    Args:
        accelerator: The program's `accelerate.Accelerator`.
        objects: Loaders, models, optimizers and schedulers. They come back in this order.
    """
    others = [each for each in objects if not isinstance(each, Loader)]
    prepared = accelerator.prepare(*others) if others else ()
    remaining = iter([prepared] if len(others) == 1 else prepared)
    results: list[Any] = [
        PreparedLoader(each, accelerator) if isinstance(each, Loader) else next(remaining)
        for each in objects
    ]
    for each in results:
        if hasattr(type(each), "get_last_lr") and hasattr(each, "split_batches"):
            each.split_batches = True  # or it would step once for every rank
    return results[0] if len(results) == 1 else tuple(results)


class PreparedLoader:
    """A `Loader` that tells Accelerate where it stands. Its other attributes are the loader's."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self.loader = self.__wrapped__ = loader
        self.end_of_dataloader = False
        self.remainder = -1  # the real samples of all ranks in the last step
        self._gradient_state = accelerator.gradient_state
        if loader.device is None and accelerator.device_placement:
            loader.device = accelerator.device
        # Accelerate gathers equal batches from all ranks, and then cuts the filler off the end.
        if loader.settings.shard and not (loader.training and loader.drop_last):
            tail = Tail.PAD if loader.is_stream and not loader.training else Tail.REPEAT_LAST
            loader.set_tail(tail)
        if loader.training:
            accelerator.register_for_checkpointing(loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        self.end_of_dataloader, self.remainder = False, -1
        self._gradient_state._add_dataloader(self)
        try:
            yield from self._marked(iter(self.loader))
        finally:
            self._gradient_state._remove_dataloader(self)

    def _marked(self, batches: Any) -> Iterator[Any]:
        position = self.loader.position
        if not self.loader.is_stream or self.loader.settings.steps_per_epoch:
            for batch in batches:
                progress = position.current()
                self.end_of_dataloader = progress.is_finished
                if self.end_of_dataloader and len(progress.plans) == 1:
                    self.remainder = progress.plans[0].real_in_last_step()
                yield batch
            return
        # Only reading ahead shows a stream's end, and states must not count that batch.
        position.drive(True)
        try:
            batch = next(batches, _END)
            while batch is not _END:
                at_step, following = position.current(), next(batches, _END)
                self.end_of_dataloader = following is _END
                batches.held_back = int(not self.end_of_dataloader)
                position.confirm(position.current() if self.end_of_dataloader else at_step)
                yield batch
                batch = following
        finally:
            position.drive(False)
