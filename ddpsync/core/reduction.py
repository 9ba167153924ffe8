"""`all_reduce`: the ranks combine their flags and numbers, so that all take the same decision."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from torch.utils.data import get_worker_info

from ddpsync.core.ranks import Group, Ranks
from ddpsync.errors import DdpsyncError

T = TypeVar("T")
Op = Literal["any", "all", "sum", "mean", "min", "max"]


def all_reduce(tree: T, op: Op | Mapping[Any, str], group: Group = None) -> T:
    """Combines every rank's flags, numbers and small tensors in one collective.

    All ranks get the same bits. A result has the type and device of the value that it replaces,
    except that a sum of bools is an integer and a mean of integers is a float. It has no gradient.
    Bad input on any rank raises on all of them, and the group stays usable.

    Args:
        tree: A bool, int, float, tensor or numpy array, or nested containers of them. Every rank
            passes the same keys, and tensors of the same shapes and dtypes.
        op: "any", "all", "sum", "mean", "min" or "max", or a mapping from each top-level key of
            the tree to one of those. It applies to each element of a tensor.
        group: The process group, or a one-dimensional `DeviceMesh`. The default is the whole job.

    >>> all_reduce({"bad": False, "tokens": 512}, {"bad": "any", "tokens": "sum"})
    {'bad': False, 'tokens': 512}
    """
    if get_worker_info() is not None:
        raise DdpsyncError("a DataLoader worker cannot all_reduce. Call it in the training step.")
    return Ranks.of(group).all_reduce(tree, op)
