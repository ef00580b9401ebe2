"""Run in this process where they can be, so that runs share their compiled programs."""

import gzip
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxsample as js
from tests.examples.running import run
from tests.helpers import KEY

FILES = {
    "Barcodes.dat": "# subject barcode\n1 5\n6 63\n7 81\n",
    "Landmark_Groundtruth.dat": "6 1.5 2.5 0 0\n7 -1 4 0 0\n",
    "Robot2_Odometry.dat": "# time v w\n1248444187.886 0.1 0\n1248444188.886 0.1 0\n",
    "Robot2_Measurement.dat": "1248444188.29 81 2.06 0\n1248444188.29 5 1 0\n1248444188.3 34 1 0\n",
}
SCAN = b"L " + b"1 " * 186


@pytest.fixture
def landmarks(example, monkeypatch):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["localise_landmarks.py", *map(str, arguments)])
        example("localise_landmarks").main()

    return main


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace("\n", " \r\n\r\n"), encoding="utf-8-sig")
    return tmp_path


def share_near_walls(sensor, poses, scans):
    """Of the beams' ends, within 0.3 m. The map's origin is zero."""
    distances = ndimage.distance_transform_edt(~(np.asarray(sensor.occupancy) > 0.65))
    turns = np.exp(1j * poses[:, 2:])
    beams = sensor.mount[0] + scans * np.exp(1j * np.asarray(sensor.angles))
    ends = (poses[:, :2] @ [[1], [1j]] + turns * beams)[scans < sensor.max_range]
    cells = np.array([ends.imag, ends.real]) / sensor.resolution - 0.5
    return np.mean(ndimage.map_coordinates(distances, cells, order=0, cval=99) <= 3)


def test_a_log_is_read_by_barcode_and_keeps_its_stamps(example, folder):
    log = example("mrclam").read_log(folder, 2)
    np.testing.assert_allclose(log.times - 1248444187.886, np.arange(11) / 10, atol=1e-6)
    np.testing.assert_allclose(log.commands[:, 0], [0] * 3 + [0.01] * 8, atol=1e-6)
    np.testing.assert_allclose(log.sightings[4], [[1, 2, 0]])
    assert np.isnan(np.delete(log.sightings, 4, 0)).all()


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("Robot2_Odometry.dat", "1248444188.9 0.1", "Robot2_Odometry.dat, line 4: expected 3"),
        ("Robot2_Odometry.dat", "12484 0.1 0", "Robot2_Odometry.dat, line 4: the time 12484"),
        (
            "Robot2_Odometry.dat",
            "1248443188 0 0",
            "Robot2_Odometry.dat, line 4: the time .* before",
        ),
        ("Robot2_Measurement.dat", "1248444188.3 81 2,06 0", "Measurement.dat, line 4: .*2,06"),
        ("Robot2_Measurement.dat", "1248444188.3 81 nan 0", "Measurement.dat, line 4"),
        ("Barcodes.dat", "8 81", "Barcodes.dat, line 5: barcode 81 is already listed"),
        ("Robot5_Odometry.dat", "", r"robots \[2, 5\]. Choose one with --robot"),
    ],
)
def test_a_malformed_line_is_named(landmarks, folder, name, line, message):
    (folder / name).write_text(FILES.get(name, "") + line)
    with pytest.raises(SystemExit, match=message):
        landmarks(folder, "--out", folder / "track.csv")
    assert not (folder / "track.csv").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Barcodes.dat", "5 1\n63 6\n81 7\n", "first column of both must be the subject"),
        ("Robot2_Odometry.dat", "1248444188 0.1 0\n" * 3, "Odometry.dat: .* whole seconds"),
        ("Robot2_Measurement.dat", "1248444188.29 81 2.06 -12.5\n", "bearing in radians"),
    ],
    ids=["swapped columns", "rounded times", "degrees"],
)
def test_a_file_that_was_saved_otherwise_is_refused(example, folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        example("mrclam").read_log(folder, 2)


def test_a_landmark_with_no_position_is_named(example, folder, capsys):
    (folder / "Landmark_Groundtruth.dat").write_text("7 -1 4 0 0\n")
    example("mrclam").read_log(folder, 2)
    assert "Subjects 6 are in only one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        ("read_scans", gzip.compress(b"O 1 2 3 0.5\n")[:10] + b"\xff" * 20, "cannot be read"),
        ("read_scans", gzip.compress(SCAN + b"50\n" + SCAN + b"0\n"), "line 2: .* 50.0 s before"),
        ("read_map", gzip.compress(b"resolution 10\nglobal_map[0]: 1 2\n0 255\n"), "holds 255"),
    ],
    ids=["damaged", "joined", "grey levels"],
)
def test_an_unusable_laser_file_names_the_cause(example, tmp_path, reader, content, message):
    (tmp_path / "log.GZ").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        getattr(example("localise_laser"), reader)(tmp_path / "log.GZ")


def test_a_cut_laser_line_is_named(example, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"O 1 2 3 0.5\nL 1 2 3 1 2 3 50 50\n"))
    with pytest.raises(ValueError, match=r"log\.gz, line 2: expected 187"):
        example("localise_laser").read_scans(tmp_path / "log.gz")


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
def test_mrclam_is_tracked_without_its_ground_truth(landmarks, tmp_path):
    source, out = Path(os.environ["JAXSAMPLE_DATA"], "mrclam"), tmp_path / "track.csv"
    for path in set(source.glob("*.dat")) - {source / "Robot3_Groundtruth.dat"}:
        shutil.copy(path, tmp_path / path.name.replace("Robot3", "Robot1"))
    truth = np.loadtxt(source / "Robot3_Groundtruth.dat").T
    for options, limit in ((["--causal"], 0.13), ([], 0.07)):
        landmarks(tmp_path, "--out", out, *options)
        track = np.genfromtxt(out, delimiter=",", names=True)
        np.testing.assert_allclose(np.diff(track["time"]), 0.1, atol=1e-5)
        track = track[track["time"] > truth[0, 0] + 60]
        x, y, heading = (np.interp(track["time"], truth[0], np.unwrap(part)) for part in truth[1:])
        assert np.mean((track["x"] - x) ** 2 + (track["y"] - y) ** 2) ** 0.5 < limit
        assert np.cos(track["heading"] - heading).mean() > 0.99
    assert (tmp_path / "track_path.png").stat().st_size > 20_000


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("log", ["robotdata1.log.gz", "robotdata4.log.gz"])
@pytest.mark.full_compiler
def test_nine_keys_in_ten_end_at_one_place(example, log, tmp_path):
    laser, folder = example("localise_laser"), Path(os.environ["JAXSAMPLE_DATA"], "laser")
    sensor, controls, scans = laser.load(folder / "wean.dat.gz", folder / log)
    tracks = [
        js.robotics.localize(key, laser.MOTION, sensor, controls, scans, progress=False)
        for key in jax.random.split(KEY, 10)
    ]
    ends = np.array([track.poses[-1] for track in tracks])
    assert (np.abs(ends - np.median(ends, 0)).max(1) < 0.2).sum() >= 9
    track = tracks[np.abs(ends - np.median(ends, 0)).max(1).argmin()]
    assert share_near_walls(sensor, np.asarray(track.poses), scans) > 0.85
    laser.draw(sensor, tracks[0], scans[-1]).savefig(tmp_path / "laser.png")


@pytest.mark.slow
def test_the_banana(tmp_path):
    shares = re.findall(r"([\d.]+)% inside", run("banana.py", tmp_path / "banana.png"))
    np.testing.assert_allclose(np.float64(shares), [84.5, 65.4], atol=0.25)


@pytest.mark.slow
def test_both_controllers_swing_up_and_arrive(tmp_path):
    output = run("steering.py", tmp_path / "steering.png")
    heights = np.float64(re.findall(r"height (\S+)\.", output))
    gaps, clearances = np.float64(re.findall(r"(\S+) m off, and kept (\S+) m", output)).T
    assert (heights > 0.99).tolist() == ((gaps < 0.2) & (clearances > 0)).tolist() == [True] * 2
