"""How much memory a loader takes for looking ahead, unless it is told."""

from collections.abc import Iterator
from pathlib import Path

from ddpsync.core.environment import ranks_on_machine

_SHARE = 4  # a quarter

# Where each version of cgroups is mounted, its files, and its prefix in memory.stat.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def default_budget(held: int) -> int:
    """`held` is what the loader has taken already."""
    return (free_bytes() // ranks_on_machine() + held) // _SHARE


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine has available, or less if a cgroup of this process has a limit."""
    available = 1024 * _numbers(root / "proc/meminfo")["MemAvailable:"]
    return max(min([available, *_free_in_cgroups(root)]), 0)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        for group in (Path(own), *Path(own).parents):
            folder = root / mount / group.relative_to("/")
            try:
                limit, usage = (
                    int((folder / each).read_text()) for each in (limit_file, usage_file)
                )
                stat = _numbers(folder / "memory.stat")
            except (OSError, ValueError):  # it has no limit, or lies outside the container
                continue
            # The kernel gives up cached files before it kills anything.
            cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield limit - usage + cached


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
