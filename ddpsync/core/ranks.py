"""A process group as ddpsync uses it. With no group, this process is the only rank."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from ddpsync import _C, _torch_private
from ddpsync.core.arguments import as_device, as_integer
from ddpsync.core.launch import launched_world_size
from ddpsync.errors import CommunicationError, DdpsyncError

T = TypeVar("T")
Group = dist.ProcessGroup | DeviceMesh | None
_CPU = torch.device("cpu")
_USUAL_OUTCOME_BYTES = 960  # longer ones take a second round


class Ranks:
    """One object a group, which also remembers what that group has agreed on."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # Weak, or destroy_process_group() could not close the group.
        self._group: Callable[[], object] = weakref.ref(group) if group else lambda: None
        self.members: list[int] = dist.get_process_group_ranks(group) if group else [0]
        self.rank: int = group.rank() if group else 0
        self.size = len(self.members)
        self._has_host_backend = not group or _torch_private.has_cpu_backend(group)
        self._has_nccl = group is not None and "cuda:nccl" in dist.get_backend_config(group)
        self._bound_device = group.bound_device_id if group else None
        self._suggested_gpu: torch.device | None = None
        self._collectives = 0  # numbers the messages, so that a stale one cannot pass for new
        self.checked_specs: set[str] = set()
        self.default_spec: object = None  # of the latest call that had a step and no spec
        self.calls: dict[str, int] = {}  # by spec, for draws without a step

    @staticmethod
    def of(group: Group, *, needs_others: bool = True) -> "Ranks":
        if group is None and (group := dist.group.WORLD) is None:
            if needs_others and (announced := launched_world_size()) > 1:
                raise DdpsyncError(
                    f"the environment says that this is one of {announced} ranks, but there is no "
                    "process group. Initialise it first, with ddpsync.init() or "
                    "torch.distributed.init_process_group()."
                )
            return ALONE
        if isinstance(group, DeviceMesh):
            group = _group_of(group)
        if not isinstance(group, dist.ProcessGroup):
            raise DdpsyncError(
                f"group={group!r} is not a process group that this rank belongs to. "
                "Make the call only on the group's members."
            )
        if (ranks := _known.get(group)) is None:
            ranks = _known[group] = Ranks(group)
        return ranks

    @property
    def global_rank(self) -> int:
        return self.members[self.rank]

    def root(self, src: int | None) -> int:
        """The rank within the group of the global rank `src`."""
        if src is None:
            return 0
        if as_integer("src", src) not in self.members:
            raise DdpsyncError(
                f"src={src} is not in the group. Pass one of the global ranks {self.members}."
            )
        return self.members.index(src)

    def suggest_device(self, device: torch.device | None) -> None:
        """Names this rank's GPU, for a program that has not made it current."""
        if device and device.type == "cuda":
            self._suggested_gpu = device

    def broadcast(self, tree: T, root: int, problem: str = "") -> T:
        """Raises `problem`, if any, after taking part. The source's is raised on every rank."""
        find_gpu = (
            self._gpu if self.size > 1 and self._has_host_backend and self._has_nccl else None
        )
        source = self.members[root]
        return cast(T, self._collective(_C.broadcast, tree, problem, root, source, find_gpu))

    def all_reduce(self, tree: T, op: object) -> T:
        return cast(T, self._collective(_C.all_reduce, tree, op, self.members))

    def exchange(self, compute: Callable[[], T]) -> list[T]:
        """Returns every rank's `compute()`. If one of them raises, all ranks do."""
        if self.size == 1:
            return [compute()]
        failure = None
        try:
            outcome = pickle.dumps((compute(), ""))
        except Exception as error:
            failure, outcome = error, pickle.dumps((None, describe(error)))
        gathered = self._collective(_C.all_gather_bytes, outcome, _USUAL_OUTCOME_BYTES)
        outcomes = [pickle.loads(each) for each in gathered]
        if failure:
            raise failure
        for member, (_, problem) in zip(self.members, outcomes, strict=True):
            if problem:
                raise DdpsyncError(f"rank {member} failed with {problem}")
        return [value for value, _ in outcomes]

    def share(self, value: T) -> T:
        """Returns the first rank's `value`, which may be large."""
        if self.size == 1:
            return value
        return cast(T, pickle.loads(self._collective(_C.first_ranks_bytes, pickle.dumps(value))))

    def count(self, flag: bool) -> int:
        """The number of ranks whose flag is set."""
        if self.size == 1:
            return int(flag)
        return sum(map(len, self._collective(_C.all_gather_bytes, b"1" if flag else b"", 1)))

    def require_equal(self, what: str, values: Sequence[Any], fix: str) -> None:
        for member, value in zip(self.members, values, strict=True):
            if value != values[0]:
                raise DdpsyncError(
                    f"{what} differ between ranks: rank {self.members[0]} has {values[0]} and "
                    f"rank {member} has {value}. {fix}"
                )

    def _collective(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.size == 1:
            return function(*arguments, None, _CPU, 0)
        device = _CPU if self._has_host_backend else self._gpu()
        for listener in wait_listeners:
            listener(True)
        self._collectives += 1
        try:
            return function(*arguments, self._group(), device, self._collectives)
        except _C.CollectiveError as error:
            if "Duplicate GPU" in str(error):
                raise CommunicationError(
                    f"rank {self.global_rank} and another both communicate on {self._gpu()}, which "
                    "NCCL refuses. Call torch.cuda.set_device with each rank's own GPU first."
                ) from error
            raise CommunicationError.from_backend(self.global_rank, error) from None
        finally:
            for listener in wait_listeners:
                listener(False)

    def _gpu(self) -> torch.device:
        """NCCL hangs if a rank changes its GPU, and many programs never make theirs current."""
        current = as_device("cuda")
        if current.index == 0 and self._bound_device is None:
            used = filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))
            first_used = next((torch.device("cuda", index) for index in used), None)
            self._bound_device = self._suggested_gpu or first_used
        return self._bound_device or current


# Called with True before each collective of ours and False after it, so that Monitor can time them.
wait_listeners: list[Callable[[bool], None]] = []
ALONE = Ranks(None)
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks] = weakref.WeakKeyDictionary()


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim != 1:
        names = mesh.mesh_dim_names
        example = f"mesh[{names[0]!r}]" if names else "mesh.get_group(0)"
        raise DdpsyncError(
            f"group= is a DeviceMesh of {mesh.ndim} dimensions, {names or mesh.shape}. Pass the "
            f"one dimension whose ranks take part, such as {example}."
        )
    if mesh.get_coordinate() is None:
        raise DdpsyncError(
            f"group={mesh!r} is a mesh without this rank. Make the call only on its members."
        )
    return mesh.get_group()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


def broadcast(tree: T, src: int | None = None, group: Group = None) -> T:
    """Returns the source rank's small tensors, numbers, strings and Nones, in one message.

    Args:
        tree: The values on the source, and placeholders on the others. Every rank passes the same
            keys, and tensors of the same shapes and dtypes. A tensor arrives on the device of the
            one that it replaces.
        src: The global rank of the source. The default is the group's first rank.
        group: The process group, or a one-dimensional `DeviceMesh`. The default is the whole job.

    >>> broadcast({"stage": "finetune", "scale": torch.tensor(2.0)})
    {'stage': 'finetune', 'scale': tensor(2.)}
    """
    if get_worker_info() is not None:
        raise DdpsyncError("a DataLoader worker cannot broadcast. Call it in the training step.")
    ranks = Ranks.of(group)
    return ranks.broadcast(tree, ranks.root(src))
