"""Draw weighted lists of cells that stand for all cells of a small tensor, such as some steps of a stream."""
