"""What a `Loader` tells the dataset and `collate_fn` about the batch that they are building."""

import contextvars
from typing import Any, NamedTuple

from ddpsync.core.spec import Spec
from ddpsync.errors import DdpsyncError

NO_STEP_IN_STREAM = (
    "a worker of an IterableDataset cannot know which step its batch will reach. Pass spec= to "
    "ddpsync.Loader, which then draws and trims in the main process."
)


class Loading(NamedTuple):
    """It alone decides where a loader's spec is applied: while loading, afterwards or both."""

    spec: Spec | None
    step: int | None  # unknown in the workers of an IterableDataset
    training: bool

    @property
    def trims_now(self) -> bool:
        """Whether the count is known while the batch is being built."""
        spec = self.spec
        return bool(spec and self.step is not None and spec.recycles not in spec.broadcast_names)

    @property
    def syncs_later(self) -> bool:
        """Whether the main process has to supply values, by the step or from the source rank."""
        return bool(self.spec and (self.step is None or self.spec.broadcast_names))


current: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)


def current_properties() -> dict[str, Any]:
    """Returns the drawn properties of the batch being loaded, inside a dataset or `collate_fn`."""
    loading = current.get()
    if loading is None or loading.spec is None:
        raise DdpsyncError(
            "current_properties() works only inside the dataset or collate_fn of a "
            "ddpsync.Loader that has spec=. In the training step, read them from the batch."
        )
    if loading.step is None and loading.training:
        raise DdpsyncError(NO_STEP_IN_STREAM)
    return loading.spec.draw(loading.step or 0, loading.training)
