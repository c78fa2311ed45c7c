"""The exceptions that mdpgrad raises on purpose."""


class InputError(ValueError):
    """An argument is malformed. The message names it and, where it can, the state and the action."""


class SolveError(ArithmeticError):
    """A computation on valid input did not reach a trustworthy answer."""
