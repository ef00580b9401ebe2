"""What other packages may use, beside the public names."""

from jaxsample.weights._normalize import as_log_weights, log_softmax, shifted
from jaxsample.weights._shares import MOST_SLOTS, Shares
