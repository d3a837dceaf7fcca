"""The exceptions of our own. Each holds only its message, so it crosses between processes."""


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""


class DeviceMemoryError(MemoryError):
    """The GPU ran out of memory."""
