"""A method, a family and a reader from outside the package. Each is one file, whose last line puts it in a table."""
