"""Exact token sampling from a language model's logits, without sorting the vocabulary."""

from jaxsample.decoding._generate import generate
from jaxsample.decoding._results import Draw, Generation, Verification
from jaxsample.decoding._sample import filter_logits, sample
from jaxsample.decoding._verify import verify

__all__ = ["Draw", "Generation", "Verification", "filter_logits", "generate", "sample", "verify"]
