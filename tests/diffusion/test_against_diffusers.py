import importlib

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

D = js.diffusion
pytestmark = pytest.mark.slow
SOLVERS = {
    "DDPM": (D.DDPM(), "DDPMScheduler", {}, {}),
    "DDPM with beta": (D.DDPM("beta"), "DDPMScheduler", {"variance_type": "fixed_large"}, {}),
    "DDIM": (D.DDIM(), "DDIMScheduler", {}, {}),
    "DDIM with eta": (D.DDIM(0.6), "DDIMScheduler", {}, {"eta": 0.6}),
    "DPMSolver": (D.DPMSolver(), "DPMSolverMultistepScheduler", {}, {}),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(
    ("schedule", "betas", "prediction", "their_prediction"),
    [
        (D.linear_schedule(), "linear", "noise", "epsilon"),
        (D.cosine_schedule(), "squaredcos_cap_v2", "v", "v_prediction"),
        (D.linear_schedule(), "linear", "data", "sample"),
    ],
)
def test_each_step_agrees(name, schedule, betas, prediction, their_prediction, monkeypatch):
    diffusers, torch = map(importlib.import_module, ("diffusers", "torch"))
    solver, kind, settings, options = SOLVERS[name]
    settings = settings | ({} if name == "DPMSolver" else {"clip_sample": False})
    peer = getattr(diffusers, kind)(
        beta_schedule=betas,
        prediction_type=their_prediction,
        timestep_spacing="trailing",
        **settings,
    )
    peer.set_timesteps(20)
    times, rng = peer.timesteps.tolist(), np.random.default_rng(0)
    assert times == D.time_steps(schedule, 20, 999, "time").tolist()
    state = solver.init(np.zeros((1, 6)))
    for t, next_t, key in zip(times, [*times[1:], -1], jax.random.split(KEY, 20), strict=True):
        x, output = rng.standard_normal((2, 1, 6), np.float32)
        noise = torch.tensor(np.asarray(js.random.normal(key, x.shape)))
        monkeypatch.setattr(f"{type(peer).__module__}.randn_tensor", lambda *_, n=noise, **__: n)
        theirs = peer.step(torch.tensor(output), t, torch.tensor(x), **options).prev_sample
        state, _ = solver.step(
            key, output, t, next_t, state.replace(x=x), schedule=schedule, prediction=prediction
        )
        # With the larger variance, diffusers also adds noise to the finished sample.
        if next_t >= 0 or name != "DDPM with beta":
            np.testing.assert_allclose(state.x, theirs.numpy(), rtol=1e-4, atol=1e-4)
