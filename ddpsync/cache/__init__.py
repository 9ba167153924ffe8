"""`SharedCache`: its keys, its stores in memory and on disk, and what its processes share."""
