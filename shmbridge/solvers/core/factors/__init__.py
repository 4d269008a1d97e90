"""These modules hold a CP model's factors while it is fitted."""
