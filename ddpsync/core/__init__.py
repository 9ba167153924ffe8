"""Agreeing on a step's properties and trimming a batch to them."""
