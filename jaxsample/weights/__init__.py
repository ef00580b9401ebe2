"""Log weights: normalising them, their effective size, and resampling.

The weights lie along the last axis. A row whose weights are all zero, or that holds a NaN or an
infinite weight, gives NaN or the index -1; nothing here raises on values or waits for the device.
"""

from jaxsample.weights._normalize import ess, log_mean, log_normalize, normalize
from jaxsample.weights._resample import Resampling, resample

__all__ = ["Resampling", "ess", "log_mean", "log_normalize", "normalize", "resample"]
