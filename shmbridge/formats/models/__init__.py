"""This package saves, loads, describes, plots and exports models. Each family of models has one record here."""
