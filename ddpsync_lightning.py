"""The callback that Lightning adds to every `Trainer`, through its entry points.

It lies outside the package, and imports ddpsync only in a program that uses it. The work is done in
`ddpsync.integrations.lightning`.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

_HOOKS = (
    "setup",
    "on_load_checkpoint",
    "on_train_start",
    "on_train_batch_start",
    *(
        f"on_{stage}_{moment}"
        for stage in ("validation", "test", "predict")
        for moment in ("start", "batch_start", "batch_end")
    ),
    "on_exception",
    "teardown",
)


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    members: dict[str, Any] = {name: _forwarder(name) for name in _HOOKS}
    members |= {"run": None, "__reduce__": lambda self: (_callback, (package,))}
    return type("DdpsyncCallback", (importlib.import_module(package).Callback,), members)


def _forwarder(name: str) -> Callable[..., None]:
    def forward(self: Any, trainer: Any, module: Any, *arguments: Any, **named: Any) -> None:
        is_ending = name in ("on_exception", "teardown")
        # A program may import ddpsync as late as in train_dataloader().
        is_used = "ddpsync" in sys.modules or (
            name == "on_load_checkpoint" and _has_loader_state(*arguments)
        )
        if self.run is None and is_used and not is_ending:
            self.run = importlib.import_module("ddpsync.integrations.lightning").attach(trainer)
        if hook := getattr(self.run, name, None):
            hook(*arguments, **named)
        if is_ending:
            self.run = None

    return forward


def _has_loader_state(checkpoint: dict[str, Any]) -> bool:
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return any("first_step" in state for state in loop.get("combined_loader", ()))
