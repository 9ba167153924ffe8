"""What a `Loader` tells the dataset, `collate_fn` and the step about their batch."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch.utils.data import get_worker_info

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


Properties = Callable[[], dict[str, Any]]


class Pass(Protocol):
    loader: int  # tells loaders apart
    is_receiving: bool
    received_at: float

    @property
    def is_live(self) -> bool: ...

    @property
    def is_finished(self) -> bool: ...

    def properties_at_step(self) -> Properties | None: ...


passes: "weakref.WeakSet[Pass]" = weakref.WeakSet()  # over loaders that have a spec
# A framework knows better which batches its step is on. The last of these answers.
frameworks: list[Callable[[], list[Properties | None]]] = []
_REQUIRED: Any = object()


def current_properties(default: Any = _REQUIRED) -> Any:
    """Returns the shared properties of a batch of a `Loader`, as a dict of Python values.

    In a dataset or `collate_fn` that is the batch being built. In the training loop it is the
    batch that the step is on.

    Args:
        default: What to return outside any `Loader` that has a spec, in place of an error.
    """
    if (loading := current.get()) and loading.spec:
        if loading.step is None and loading.training:
            raise DdpsyncError(NO_STEP_IN_STREAM)
        return loading.spec.draw(loading.step or 0, loading.training)
    found = [] if loading or get_worker_info() else list(filter(None, _at_step()))
    if len(found) > 1:
        raise DdpsyncError(
            f"{len(found)} Loaders with a spec are in the middle of a pass, so it is not clear "
            "whose properties are meant. Call current_properties() on the loader itself."
        )
    if not found and default is _REQUIRED:
        raise DdpsyncError(
            "current_properties() works in the dataset, the collate_fn and the loop of a "
            "ddpsync.Loader that has spec=. Elsewhere, pass it a default."
        )
    return found[0]() if found else default


def _at_step() -> list[Properties | None]:
    if any(each.is_receiving for each in passes):  # the caller may be a thread of the dataset's
        return []
    if frameworks and (known := frameworks[-1]()):
        return known
    live = sorted((each for each in passes if each.is_live), key=lambda each: each.received_at)
    # A loop that stops at len(loader) never exhausts its iterator.
    by_loader = {each.loader: each for each in live if each is live[-1] or not each.is_finished}
    return [each.properties_at_step() for each in by_loader.values()]
