"""These modules do HOOI on a sparse tensor, reading its nonzeros in place."""
