"""These modules fit CP under any loss, by Newton steps for each row."""
