"""The arguments of `Loader` that must be the same on every rank."""

import dataclasses

from ddpsync.core.spec import Spec
from ddpsync.data.plan import Tail


@dataclasses.dataclass(frozen=True)
class Settings:
    spec: Spec | None
    training: bool
    seed: int | None
    accumulate: int
    steps_per_epoch: int | None
    tail: Tail
    shard: bool
    is_contiguous: bool
    from_rank_zero: bool
    check_data: bool

    @property
    def communicates(self) -> bool:
        return self.training or self.shard

    @property
    def carries_on(self) -> bool:
        """Whether an epoch goes on where the last one stopped."""
        return self.training and self.steps_per_epoch is not None

    def draws_in(self, batches: int) -> int:
        return -(-batches // self.accumulate)
