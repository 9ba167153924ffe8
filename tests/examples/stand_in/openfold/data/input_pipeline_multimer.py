from openfold.data.input_pipeline import map_fn

__all__ = ["map_fn"]
