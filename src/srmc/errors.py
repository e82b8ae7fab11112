"""The exceptions and the warning that all packages share."""


class InputError(ValueError):
    """An argument, model or file is invalid. The message names the cause and suggests a fix."""


class SamplingWarning(UserWarning):
    """A run finished, but `fit.problems` is not empty."""


class WorkerError(Exception):
    """A process of a pool died while it evaluated the user's function."""
