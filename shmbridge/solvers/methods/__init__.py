"""Each method has a folder here, with its record in `method.py`."""
