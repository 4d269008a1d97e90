"""These modules run fits and judge models: the choice of rank and start, the diagnostics, and new data."""
