"""Fast multilayer perceptrons with hand-derived backprop, on CUDA GPUs and on the CPU."""

from gpunn.backend.choice import get_backend
from gpunn.errors import DeviceMemoryError, DivergenceError
from gpunn.gradient_check import check_gradients
from gpunn.network import Network
from gpunn.optimizers import SGD, Adam
from gpunn.state import History

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "DeviceMemoryError",
    "DivergenceError",
    "History",
    "Network",
    "check_gradients",
    "get_backend",
]
