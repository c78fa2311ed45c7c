"""The report: each theorem run on a model, with its bound against the measurement."""
