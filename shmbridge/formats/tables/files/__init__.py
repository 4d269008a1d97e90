"""The readers of files that hold a table: text, Parquet, Feather and spreadsheets."""
