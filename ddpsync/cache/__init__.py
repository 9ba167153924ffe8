"""`SharedCache`: its keys, its store, and the folder that a job's processes share."""
