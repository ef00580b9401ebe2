"""A simulated floor with a laser and landmarks, in plain NumPy."""

import numpy as np

import jaxsample as js

RESOLUTION, ORIGIN, MOUNT = 0.1, np.array([-3.0, 2.0, 0.4]), np.array([0.3, -0.1, 0.5])
ANGLES, MAX_RANGE = np.linspace(-2, 2, 40), 9.0
GRID = np.ones((90, 140))
GRID[2:-2, 2:-2] = 0
GRID[55:, 50:54] = GRID[:25, 95:] = GRID[60:70, 100:112] = GRID[8:14, 10:30] = GRID[75:, :12] = 1
LANDMARKS = np.array([[0.0, 3], [2, 10], [9, 8], [4, 12], [-4, 9], [5, 6]])
MOTION = js.robotics.OdometryMotion([0.02, 0.01, 0.02, 0.002])


def composed(pose, local):
    c, s = np.cos(pose[2]), np.sin(pose[2])
    return pose + np.array([c * local[0] - s * local[1], s * local[0] + c * local[1], local[2]])


def laser(**settings):
    settings = {"origin": ORIGIN, "mount": MOUNT} | settings
    return js.robotics.LikelihoodField(GRID, RESOLUTION, ANGLES, MAX_RANGE, **settings)


def camera(**settings):
    return js.robotics.RangeBearing(LANDMARKS, 0.1, 0.03, **{"mount": MOUNT} | settings)


def circle(centre, num_steps):
    """Poses in the grid's frame."""
    turns = 0.08 * np.arange(num_steps)
    return np.stack([centre[0] + np.sin(turns), centre[1] - np.cos(turns), turns], 1)


def scan(pose):
    x, y, heading = composed(pose, MOUNT)
    along = np.arange(0, MAX_RANGE, 0.02)[:, None]
    rows = np.clip((y + along * np.sin(heading + ANGLES)) // RESOLUTION, 0, 89).astype(int)
    columns = np.clip((x + along * np.cos(heading + ANGLES)) // RESOLUTION, 0, 139).astype(int)
    hits = GRID[rows, columns] == 1
    return np.where(hits.any(0), along[hits.argmax(0), 0], np.inf)


def sighting(pose):
    x, y, heading = composed(composed(ORIGIN, pose), MOUNT)
    dx, dy = (LANDMARKS - [x, y]).T
    return np.stack([np.arange(len(dx)), np.hypot(dx, dy), np.arctan2(dy, dx) - heading], 1)


def kidnapping(num_steps=40):
    """True poses in the grid's frame and the world's, and noisy odometry that misses the jump."""
    poses = np.vstack([circle((3, 4), num_steps), circle((8, 4.5), num_steps)])
    controls = js.robotics.odometry_controls(poses)
    controls[num_steps] = controls[num_steps - 1]
    controls *= np.random.default_rng(0).normal(1, 0.1, controls.shape)
    return poses, np.array([composed(ORIGIN, pose) for pose in poses]), controls
