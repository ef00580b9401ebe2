from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.robotics import ArcMotion, OdometryMotion, VelocityMotion, linearize, propagate
from tests.helpers import KEY, assert_mean, compilations

# Not a whole number of tiles.
N = 200_001
ORIGIN = np.zeros((N, 3))
QUARTER_CIRCLE = np.tile([0.4, np.pi / 40], (20, 1))
ALPHAS = np.array([0.01, 0.02, 0.03, 0.04, 0.05, 0.06])


class Drifting(js.robotics.Motion):
    CONTROLS: ClassVar = ("speed",)
    NUM_NOISES: ClassVar = 1
    gust: float

    def change(self, pose, control, noise):
        return control[0] - 0.5 * pose[0] + self.gust * noise[0], 0, 0


def velocity_by_the_book(rng, heading, v, omega, dt):
    sds = np.sqrt(ALPHAS[::2] * v**2 + ALPHAS[1::2] * omega**2)
    v, omega, gamma = rng.normal([v, omega, 0], sds, (N, 3)).T
    after = heading + omega * dt
    dx, dy = np.sin(after) - np.sin(heading), np.cos(heading) - np.cos(after)
    return np.stack([v / omega * dx, v / omega * dy, after + gamma * dt], 1)


def odometry_by_the_book(rng, heading, dx, dy, turn):
    first, move = np.arctan2(dy, dx), np.hypot(dx, dy)
    second, (a1, a2, a3, a4) = turn - first, ALPHAS[:4]
    variances = a1 * np.array([first, 0, second]) ** 2 + a2 * move**2
    variances[1] = a3 * move**2 + a4 * (first**2 + second**2)
    first, move, second = rng.normal([first, move, second], variances**0.5, (N, 3)).T
    direction = heading + first
    return np.stack([move * np.cos(direction), move * np.sin(direction), direction + second], 1)


@pytest.mark.parametrize(
    ("motion", "book", "control"),
    [
        (VelocityMotion(ALPHAS), velocity_by_the_book, (1.5, -0.8, 0.7)),
        (OdometryMotion(ALPHAS[:4]), odometry_by_the_book, (0.9, 0.4, -0.6)),
    ],
)
def test_the_books_models(motion, book, control):
    ours = np.float64(propagate(KEY, motion, ORIGIN + np.array([0, 0, 2.0]), [control]))
    theirs = book(np.random.default_rng(0), 2.0, *control)
    ours, theirs = ours - theirs.mean(0), theirs - theirs.mean(0)
    assert_mean((ours - theirs)[:, None], 0)
    products = [poses[:, :, None] * poses[:, None] for poses in (ours, theirs)]
    assert_mean((products[0] - products[1])[:, None], 0)


def test_the_banana_and_no_compiling_for_new_settings():
    def measure(degrees):
        motion = ArcMotion(np.radians(degrees), 0.05)
        poses = propagate(KEY, motion, ORIGIN, QUARTER_CIRCLE)
        gaussian = linearize(motion, [0, 0, 0], QUARTER_CIRCLE)
        assert len(np.unique(poses, axis=0)) == N
        offset = np.subtract(js.robotics.pose_moments(poses).mean, gaussian.mean)
        return gaussian.share_inside(poses), np.hypot(*offset[:2])

    assert measure(3)[0] == pytest.approx(0.845, abs=0.004)
    with compilations() as compiled:
        share, offset = measure(12)
    assert compiled == []
    assert share == pytest.approx(0.654, abs=0.005)
    assert offset == pytest.approx(0.65, abs=0.02)


def test_a_users_model_with_its_paths_and_linearisation():
    controls = np.ones((131, 1))
    paths = np.asarray(propagate(KEY, Drifting(0.3), ORIGIN[:5000], controls, paths=True))
    np.testing.assert_allclose(
        paths[:, -1], propagate(KEY, Drifting(0.3), ORIGIN[:5000], controls), atol=1e-5
    )
    kept = 0.5 ** np.arange(1, 132)
    mean, variance = 2 * (1 - kept), 0.09 * (1 - kept**2) / 0.75
    assert_mean((paths[:, None, :, 0] - mean) ** 2, variance)
    gaussians = linearize(Drifting(0.3), [0, 0, 0], controls, np.eye(3), paths=True)
    np.testing.assert_allclose(gaussians.mean[:, 0], mean, 1e-5)
    np.testing.assert_allclose(gaussians.covariance[:, 0, 0], variance + kept**2, 1e-5)


@pytest.mark.slow(optimised=False)
def test_a_straight_line_has_its_value_and_slope():
    def end(omega):
        controls = jnp.array([[1, omega, 0.1]])
        return propagate(KEY, VelocityMotion([0] * 6), [[0, 0, 1.0]], controls)[0, 0]

    x, slopes = jax.vmap(jax.value_and_grad(end))(jnp.array([0, 2e-6, 1e-5]))
    np.testing.assert_allclose(x, 0.1 * np.cos(1), 1e-5)
    np.testing.assert_allclose(slopes, -0.005 * np.sin(1), 1e-4)


@pytest.mark.parametrize(
    ("build", "moving"),
    [
        (lambda size: ArcMotion(size, size), [0.5, 0.2]),
        (lambda size: OdometryMotion(size * jnp.ones(4)), [0.5, 0.1, 0.2]),
        (lambda size: VelocityMotion(size * jnp.ones(6)), [0.5, 0.4, 0.5]),
    ],
)
def test_gradients_match_differences_and_survive_standing_still(build, moving):
    @jax.jit
    @jax.value_and_grad
    def spread(parameters):
        controls = parameters[1:] * np.array([[1], [0], [1]])
        return (propagate(KEY, build(parameters[0]), ORIGIN[:100], controls) ** 2).mean()

    at = np.array([0.1, *moving], np.float32)
    steps = 1e-3 * np.eye(len(at), dtype=np.float32)
    differences = [(spread(at + step)[0] - spread(at - step)[0]) / 2e-3 for step in steps]
    np.testing.assert_allclose(spread(at)[1], differences, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(
    ("control", "sd"),
    [((0.1, 0, 0), 0.0316), ((-0.1, 0, 0), 0.0316), ((0, 1e-6, 0.1), 0.0224), ((0, 0, 0), 0)],
)
def test_reversing_and_jitter_add_no_false_turns(control, sd):
    poses = np.float64(propagate(KEY, OdometryMotion([0.05] * 4), ORIGIN, [control]))
    assert poses[:, 2].std() == pytest.approx(sd, rel=0.01)
    np.testing.assert_allclose(poses.mean(0), control, atol=4e-4)


def test_small_steps_add_up_or_are_refused():
    exact, steps = ArcMotion(0, 0), np.tile([0.01, 0], (100_000, 1))
    np.testing.assert_allclose(propagate(KEY, exact, [[5000, 0, 0]], steps)[0, 0], 6000, atol=0.002)
    far, steps = np.array([[5.4e6, 0, 0]]), np.tile([0.1, 0], (1000, 1))
    with pytest.raises(ValueError, match="local origin"):
        propagate(KEY, exact, far, steps)
    assert np.isnan(jax.jit(propagate)(KEY, exact, far, steps)).all()
    with jax.enable_x64():
        np.testing.assert_allclose(propagate(KEY, exact, far, steps)[0, 0] - 5.4e6, 100, 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ArcMotion(-1, 0), "heading_noise must be"),
        (lambda: VelocityMotion([1, 2, 3]), "4 or 6"),
        (lambda: OdometryMotion([1, 2, 3, np.nan]), "finite"),
        (lambda: propagate(KEY, ArcMotion, ORIGIN, QUARTER_CIRCLE), "motion must be"),
        (lambda: propagate(KEY, ArcMotion(0, 0), ORIGIN.T, QUARTER_CIRCLE), "x, y, heading"),
        (lambda: propagate(KEY, ArcMotion(0, 0), ORIGIN * np.nan, QUARTER_CIRCLE), "finite"),
        (lambda: propagate(KEY, VelocityMotion(ALPHAS), ORIGIN, QUARTER_CIRCLE), "v, omega, dt"),
        (lambda: propagate(KEY, VelocityMotion(ALPHAS), ORIGIN, [[1, 0, -1]]), "dt is negative"),
        (lambda: propagate(KEY, Drifting(1), ORIGIN, np.ones((10**6, 1)), paths=True), "GB"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_motion_may_have_no_noise():
    class Exact(js.robotics.Motion):
        CONTROLS: ClassVar = ("distance",)
        NUM_NOISES: ClassVar = 0

        def change(self, pose, control, noise):
            return control[0], 0, 0

    moved = js.robotics.propagate(KEY, Exact(), np.zeros((4, 3)), [[1.0], [2.0]])
    np.testing.assert_array_equal(moved, [[3, 0, 0]] * 4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("convert", [float, np.float64])
def test_settings_may_be_any_real_numbers(convert):
    motion, job = js.robotics.ArcMotion(0.25, 0.5), (np.zeros((5, 3)), np.full((3, 2), 0.1))
    moved = js.robotics.propagate(KEY, jax.tree.map(convert, motion), *job)
    np.testing.assert_array_equal(moved, js.robotics.propagate(KEY, motion, *job))
