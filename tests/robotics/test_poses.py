import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

RNG = np.random.default_rng(0)


def test_headings_are_angles_and_weightless_poses_do_not_count():
    poses = [[1e3, 0, np.pi - 0.1], [1e3 + 1, 2, 0.1 - np.pi], [np.nan, 0, 0]]
    moments = js.robotics.pose_moments(poses, [0, 0, -np.inf])
    np.testing.assert_allclose(np.abs(moments.mean), [1000.5, 1, np.pi], 1e-6)
    np.testing.assert_allclose(moments.covariance, np.outer([0.5, 1, 0.1], [0.5, 1, 0.1]), 1e-4)
    assert moments.share_inside([[1000.5, 1, 0], [1001, 2, 0], [1000.5, 1.1, 0]]) == np.float32(
        2 / 3
    )


def test_the_ellipse_is_at_its_distance():
    covariance = np.array([[4, 1.5, 0], [1.5, 1, 0], [0, 0, 1]])
    offsets = js.robotics.PoseGaussian(np.ones(3), covariance).ellipse(3) - 1
    np.testing.assert_allclose(
        (offsets @ np.linalg.inv(covariance[:2, :2]) * offsets).sum(1), 9, 1e-4
    )


def test_unix_times_keep_their_steps():
    stamps = 1.25e9 + 0.1 * np.arange(5)
    np.testing.assert_allclose(js.robotics.time_steps(stamps), 0.1, atol=1e-6)
    with pytest.raises(ValueError, match="already lost"):
        js.robotics.time_steps(np.float32(stamps))
    with pytest.raises(ValueError, match="go back at index 1"):
        js.robotics.time_steps(stamps[::-1])


def test_odometry_far_from_the_origin_is_retraced():
    poses = RNG.normal(size=(30, 3)) * np.repeat([[1, 1, 2], [0.002, 0.002, 2]], 15, 0)
    controls = js.robotics.odometry_controls(poses + np.array([5.4e6, 0, 0]))
    exact = js.robotics.OdometryMotion([0] * 4)
    (path,) = js.robotics.propagate(KEY, exact, poses[:1], controls, paths=True)
    np.testing.assert_allclose(js.robotics.wrap_angle(path - poses), 0, atol=2e-5)
    assert np.abs(controls[:, 2]).max() <= np.pi


def test_clusters_part_places_and_headings_but_not_one_wide_cloud():
    centres = np.array([[20, 0, np.pi], [0, 0, 0], [0, 0, 2.5], [3, 0, 0]])
    sds, shares = np.repeat([[2, 1, 0.3], [0.1, 0.1, 0.05]], [1, 3], 0), [0.5, 0.3, 0.15, 0.05]
    poses = RNG.normal(centres, sds, (2000, 4, 3)).reshape(-1, 3)
    found = js.robotics.clusters(poses, np.tile(np.log(shares), 2000))
    np.testing.assert_allclose(found.probability, shares + [0] * 4, atol=0.003)
    np.testing.assert_allclose(js.robotics.wrap_angle(found.mean[:4] - centres) / sds, 0, atol=0.1)
    np.testing.assert_allclose(np.diagonal(found.covariance[:4], 0, 1, 2) ** 0.5, sds, 0.08)
    assert "probability" in repr(found)


def test_many_light_poses_count_beside_a_heavy_one():
    poses = np.random.default_rng(0).normal(0.2, 0.02, (10**6, 3)).astype("f")
    poses[len(poses) // 2 :, 0] += 20
    weights = np.repeat([1.0, 0.1], len(poses) // 2)
    weights[0] = 5000
    found = js.robotics.clusters(poses, np.log(weights), max_clusters=1)
    np.testing.assert_allclose(found.probability, [0.91], atol=0.01)
