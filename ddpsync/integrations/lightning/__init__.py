"""Makes a `Loader` exact under Lightning. The module `ddpsync_lightning` adds it as a callback.

Lightning has no hook for some of the moments that matter, so a few methods of one `Trainer`'s own
objects are wrapped while it runs. tests/integrations covers each on the oldest and newest version.
"""

from ddpsync.integrations.lightning.callback import attach

__all__ = ["attach"]
