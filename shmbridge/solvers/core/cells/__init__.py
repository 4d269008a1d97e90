"""These modules say which cells count and for how much, and take sums of a CP model over them.

Begin at cells.py. It visits cells as batches (batch.py), and takes the zeros from all_cells.py or from sampler.py.
"""
