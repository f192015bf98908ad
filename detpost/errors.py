"""The errors detpost raises. Each message gives the cause and the remedy."""


class DetpostError(Exception):
    """Base of every error that detpost raises on purpose."""


class UsageError(DetpostError, ValueError):
    """The settings are wrong, contradict each other or leave the input ambiguous."""


class DataError(DetpostError, ValueError):
    """An input cannot be read or holds invalid values, or an output cannot be written."""


class EngineError(DetpostError, RuntimeError):
    """The engine that was asked for is missing or failed."""
