"""Corrects the counts in a checkpoint that Lightning has read and not yet applied.

Lightning resumes by counts that depend on the hook in which the checkpoint was saved. Here they are
brought into one of two forms: between two epochs, or inside one.
"""

from typing import Any

from ddpsync.data.state import is_state


def normalize(checkpoint: dict[str, Any], counts_saved_batch: bool) -> list[Any] | None:
    """Between epochs, it takes out and returns the loaders' states, which Lightning would drop.

    Before 2.5, Lightning does not count the batch at whose end the checkpoint was saved.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    ours = list(filter(is_state, loop.get("state_dict", {}).get("combined_loader", ())))
    if not ours:
        return None
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    started, is_last_batch = epochs["current"]["started"], batches["is_last_batch"]
    has_ended = epochs["current"]["processed"] == started
    is_in_batch_end = batches["current"]["processed"] > batches["current"]["completed"]
    # Lightning also ends an epoch that a limit on steps or time has stopped.
    is_cut_short = not is_last_batch and any(
        each["done"] not in (0, each["total"]) for each in ours
    )
    is_between = not is_cut_short if has_ended else is_in_batch_end and is_last_batch

    if is_in_batch_end and (is_between or not counts_saved_batch):
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += is_between
        for counts in (batches["total"], batches["current"]):
            counts["completed"] += 1
    if not is_between:
        for counts in (epochs["total"], epochs["current"]) if has_ended else ():
            counts.update(ready=started, processed=started - 1, completed=started - 1)
        return None
    for counts in (epochs["total"], epochs["current"]):
        counts.update(dict.fromkeys(counts, started))
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return list(loop["state_dict"].pop("combined_loader"))
