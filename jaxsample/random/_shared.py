"""What other packages may use, beside the public names."""

from jaxsample.random._bits import fused_bits, separate_bits
from jaxsample.random._discrete import high_word, scale_words
from jaxsample.random._draws import (
    as_fast_distribution,
    draw_batch,
    neighbouring_keys,
    trace_sampler,
)
from jaxsample.random._threefry import encrypt, words
from jaxsample.random._transforms import bits_to_exponential, bits_to_logistic, signed_tail
