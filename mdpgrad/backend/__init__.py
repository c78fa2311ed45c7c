"""The machine, compiling, caches and the run axis, with the types and errors that every layer needs."""
