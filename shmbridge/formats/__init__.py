"""This package reads and writes files of tensors and models, and converts the objects of other libraries.

`readers.READERS` lists the formats that can be read, and `writers.WRITERS` those that can be written.
"""
