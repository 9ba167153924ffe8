"""`Loader`. A batch goes through these files in turn:

1. `sampling` runs the sampler, and `planner` has the ranks agree on a `plan`.
2. `map_pass` or `stream_pass` makes a task for each batch, and `workers` hands the tasks out.
3. `fetch` reads the samples, and `collate` stacks them.
4. `transport` carries the batch to the main process, and `upload` to a GPU.
5. `base_pass` gives it to the loop, and `position` counts it.
"""
