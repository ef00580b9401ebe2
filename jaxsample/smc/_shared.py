"""What other packages may use, beside the public names."""

from jaxsample.smc._cloud import ancestors_of, pick
