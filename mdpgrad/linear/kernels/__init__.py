"""The ways to solve the system. Each states what it costs and how large its error is."""
