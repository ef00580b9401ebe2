import jax
import numpy as np
import pytest
from scipy import ndimage, stats

import jaxsample as js
from tests.helpers import KEY, assert_mean
from tests.robotics import world

POSE = np.array([3.0, 4, 1])
IN_WORLD = world.composed(world.ORIGIN, POSE)


def test_the_field_is_that_of_the_true_distances_and_bad_beams_are_ignored():
    laser, ranges = world.laser(independent_beams=100), world.scan(POSE) - 0.23
    ranges[:5] = np.nan, np.inf, 0, -1, world.MAX_RANGE
    used = np.flatnonzero(ranges[5:] < world.MAX_RANGE) + 5
    x, y, heading = world.composed(POSE, world.MOUNT)
    ends = x + 1j * y + ranges[used] * np.exp(1j * (heading + world.ANGLES[used]))
    cells = (np.array([ends.imag, ends.real]) // world.RESOLUTION).astype(int)
    distances = world.RESOLUTION * ndimage.distance_transform_edt(1 - world.GRID)[*cells]
    expected = np.log(0.05 + 0.95 * np.exp(-0.5 * (distances / 0.15) ** 2)).sum()
    weigh = jax.jit(type(laser).log_likelihood)
    assert weigh(laser, ranges, IN_WORLD) == pytest.approx(expected, rel=1e-4)
    tempered = laser.replace(independent_beams=4)
    assert weigh(tempered, ranges, IN_WORLD) == pytest.approx(expected * 4 / len(used), rel=1e-4)
    off_the_map = (len(used) + 1) * np.log(0.05)
    assert weigh(laser, ranges, IN_WORLD + 1e3) == pytest.approx(off_the_map, rel=1e-4)
    drawn = np.asarray(laser.beam_ends(ranges, IN_WORLD))
    in_world = world.ORIGIN[0] + 1j * world.ORIGIN[1] + ends * np.exp(1j * world.ORIGIN[2])
    np.testing.assert_allclose(drawn[used] @ [1, 1j], in_world, atol=1e-4)
    assert np.isnan(drawn[:5]).all()


def test_a_global_start_is_even_over_the_floor():
    poses = np.asarray(
        jax.jit(jax.vmap(world.laser(origin=(1, 2)).random_pose))(js.random.split(KEY, 20_000))
    )
    rows, columns = np.nonzero(world.GRID == 0)
    assert_mean(poses[:, None], [1.05 + 0.1 * columns.mean(), 2.05 + 0.1 * rows.mean(), 0])
    cells = ((poses[:, 1::-1] - [2, 1]) // world.RESOLUTION).astype(int)
    assert world.GRID[*cells.T].mean() < 1e-3


def test_a_reading_follows_students_t_with_a_floor():
    camera, rows = world.camera(relative_range_noise=0.02), world.sighting(POSE)[:4]
    rows += [[0, 0.15, -0.02 + 2 * np.pi], [0, 0, 3], [0, np.nan, 0], [0, 100, 0]]
    densities = [
        stats.multivariate_t(shape=np.diag([0.1 + 0.02 * row[1], 0.03]) ** 2, df=4).pdf(error)
        for row, error in zip(rows, ([0.15, 0.02], [0, 3]), strict=False)
    ]
    expected = np.log(0.95 * np.array(densities) + 0.05 / (2 * np.pi * 30)).sum()
    assert jax.jit(camera.log_likelihood)(rows, IN_WORLD) == pytest.approx(expected, abs=2e-3)
    assert jax.jit(camera.fit)(rows, IN_WORLD) == 0.5


def test_guided_poses_weigh_the_same_as_blind_ones():
    camera = world.camera(max_range=12).replace(range_noise=0.4, bearing_noise=0.1)
    rows = world.sighting(POSE)[:2]

    @jax.jit
    @jax.vmap
    def difference(keys):
        pose, log_ratio = camera.propose(keys[0], rows)
        guided = jax.numpy.exp(log_ratio + camera.log_likelihood(rows[:1], pose))
        return guided, jax.numpy.exp(camera.log_likelihood(rows[:1], camera.random_pose(keys[1])))

    guided, blind = difference(js.random.split(KEY, (10**6, 2)))
    assert_mean((guided - blind)[:, None], 0)
    assert guided.std() < blind.std() / 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: world.laser().replace(occupancy=100 * world.GRID), "Divide a ROS grid"),
        (lambda: world.laser().replace(occupancy=0 * world.GRID), "no wall"),
        (lambda: world.laser().replace(angles=np.arange(180)), "radians"),
        (lambda: world.laser(origin=(5e5, 5.4e6)), "local origin"),
        (lambda: world.camera().replace(landmarks=world.LANDMARKS.T), r"rows of \(x, y\)"),
        (lambda: world.camera().replace(landmarks=world.LANDMARKS + 5.4e6), "local origin"),
        (lambda: world.camera().replace(range_noise=0), "above 0"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
