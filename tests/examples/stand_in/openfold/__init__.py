"""The names and signatures of OpenFold's data pipeline, over toy JSON files."""

import collections

# The parses in this process, by kind.
parses = collections.Counter()
