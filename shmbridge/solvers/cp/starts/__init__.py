"""Where a CP fit begins."""
