"""Readers and writers: tables, arrays, NetCDF, Gymnasium and other libraries' models."""
