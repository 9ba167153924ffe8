"""What a `Loader` tells the dataset and `collate_fn` about the batch that they are building."""

import contextvars
from typing import Any, NamedTuple

from ddpsync.core.spec import Spec
from ddpsync.errors import DdpsyncError


class Loading(NamedTuple):
    spec: Spec | None
    step: int | None  # unknown in the workers of an IterableDataset
    training: bool


current: contextvars.ContextVar[Loading | None] = contextvars.ContextVar("loading", default=None)

NO_STEP_IN_STREAM = (
    "a worker of an IterableDataset cannot know which step its batch will reach. Pass spec= to "
    "ddpsync.Loader, which then draws and trims in the main process."
)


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
