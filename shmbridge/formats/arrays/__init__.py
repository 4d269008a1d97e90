"""This package reads binary files of arrays: NumPy's, SPLATT's, MATLAB's, NetCDF, HDF5 and Zarr.

It also writes NumPy's and SPLATT's, and converts xarray's arrays, which follow the same conventions as NetCDF.
"""
