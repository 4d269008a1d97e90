"""Models in files, plots and spreadsheets."""
