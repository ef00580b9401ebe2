"""Diffusion models: schedules, the training loss, and samplers for a trained denoiser."""

from jaxsample.diffusion._forward import add_noise, loss
from jaxsample.diffusion._sample import sample
from jaxsample.diffusion._schedule import (
    Schedule,
    cosine_schedule,
    linear_schedule,
    schedule_from_betas,
)
from jaxsample.diffusion._solvers import DDIM, DDPM, DPMSolver, Solver, SolverState
from jaxsample.diffusion._times import time_steps

__all__ = [
    "DDIM",
    "DDPM",
    "DPMSolver",
    "Schedule",
    "Solver",
    "SolverState",
    "add_noise",
    "cosine_schedule",
    "linear_schedule",
    "loss",
    "sample",
    "schedule_from_betas",
    "time_steps",
]
