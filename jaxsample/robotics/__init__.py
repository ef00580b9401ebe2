"""Robots in the plane: motion models, sensor models and localisation. Angles are in radians."""

from jaxsample.robotics._belief import Belief, Fix
from jaxsample.robotics._clusters import Clusters, clusters
from jaxsample.robotics._gaussian import PoseGaussian, linearize, pose_moments
from jaxsample.robotics._landmarks import RangeBearing
from jaxsample.robotics._laser import LikelihoodField
from jaxsample.robotics._localizer import Localizer
from jaxsample.robotics._motion import ArcMotion, Motion, OdometryMotion, VelocityMotion
from jaxsample.robotics._poses import odometry_controls, time_steps, wrap_angle
from jaxsample.robotics._propagate import propagate
from jaxsample.robotics._sensor import Sensor
from jaxsample.robotics._track import Track, localize

__all__ = [
    "ArcMotion",
    "Belief",
    "Clusters",
    "Fix",
    "LikelihoodField",
    "Localizer",
    "Motion",
    "OdometryMotion",
    "PoseGaussian",
    "RangeBearing",
    "Sensor",
    "Track",
    "VelocityMotion",
    "clusters",
    "linearize",
    "localize",
    "odometry_controls",
    "pose_moments",
    "propagate",
    "time_steps",
    "wrap_angle",
]
