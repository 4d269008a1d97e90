"""These modules say which cells count and for how much, and take sums over them."""
