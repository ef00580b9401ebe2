"""Draws that `jax.grad` passes through, gradient estimators, and variational bounds."""

from jaxsample.gradients._bounds import elbo, importance_weighted_bound
from jaxsample.gradients._enumerate import Enumerate
from jaxsample.gradients._estimators import (
    Estimator,
    GumbelRao,
    GumbelSoftmax,
    Pathwise,
    ReinMax,
    ScoreFunction,
)
from jaxsample.gradients._expectation import expectation, pathwise
from jaxsample.gradients._gaussian import gaussian, multivariate_gaussian
from jaxsample.gradients._kl import categorical_kl, gaussian_kl
from jaxsample.gradients._measure import Measurement, measure
from jaxsample.gradients._one_hot import OneHot
from jaxsample.gradients._relaxed import gumbel_rao, gumbel_softmax, reinmax, relaxed_bernoulli

__all__ = [
    "Enumerate",
    "Estimator",
    "GumbelRao",
    "GumbelSoftmax",
    "Measurement",
    "OneHot",
    "Pathwise",
    "ReinMax",
    "ScoreFunction",
    "categorical_kl",
    "elbo",
    "expectation",
    "gaussian",
    "gaussian_kl",
    "gumbel_rao",
    "gumbel_softmax",
    "importance_weighted_bound",
    "measure",
    "multivariate_gaussian",
    "pathwise",
    "reinmax",
    "relaxed_bernoulli",
]
