"""Tools that work on any loader: `audit` for what the ranks see, `Monitor` for where time goes."""
