"""What training frameworks need from a `Loader`. No other layer knows of a framework."""
