"""Read the files that hold a table: delimited text, Parquet, Feather and spreadsheets."""
