import json
import shutil
import signal
import sys

import numpy as np
import pytest

from jaxsample._core.storage.checkpoint import Folder
from jaxsample._core.storage.interrupts import DeferredInterrupt

STATE = {
    "a['b/c'].d": np.random.default_rng(0).standard_normal((50, 40), "f"),
    "count": np.array(3, np.int32),
    "nothing": np.zeros((0, 2), bool),
}


def saved(path, count, draws=True):
    folder = Folder(path)
    for step in range(count):
        folder.write({"step": step}, STATE, {"x": np.full(5, step)} if draws else {})
    return folder


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def read_last(path):
    folder = Folder(path)
    parts = [folder.read_arrays(folder.last, part) for part in ("state", "draws")]
    return folder.read_record(folder.last)["step"], *parts


def test_what_is_written_is_read_back(tmp_path):
    saved(tmp_path, 2)
    np.testing.assert_equal(read_last(tmp_path), (1, STATE, {"x": np.ones(5)}))


def test_only_the_last_two_states_are_kept_and_other_files_are_left(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / f"save-{'0' * 32}.partial").mkdir()
    saved(tmp_path, 2, draws=False)
    saved(tmp_path, 3)
    names = ["notes.txt", "save-000003", "save-000004", "save-000005"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert sorted(path.parent.name for path in tmp_path.glob("*/state")) == names[2:]
    assert Folder(tmp_path).numbers_with_draws() == [3, 4, 5]


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damage_to_any_file_is_reported_or_harmless(tmp_path, harm):
    saved(tmp_path, 2)
    expected, reported = read_last(tmp_path), 0
    for file, data in contents(tmp_path / "save-000002").items():
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        file.write_bytes(flipped if harm == "flip" else data[:middle])
        if harm == "delete":
            file.unlink()
        try:
            np.testing.assert_equal(read_last(tmp_path), expected)
        except ValueError as error:
            assert "save-000002 is damaged" in str(error)  # noqa: PT017
            reported += 1
        file.write_bytes(data)
    assert reported >= 4


def test_the_save_before_a_damaged_one_can_be_used(tmp_path):
    saved(tmp_path, 3)
    (tmp_path / "save-000003" / "record.json").write_text("")
    with pytest.raises(ValueError, match="Move that save away"):
        read_last(tmp_path)
    shutil.rmtree(tmp_path / "save-000003")
    assert read_last(tmp_path)[0] == 1


def test_a_failed_write_changes_nothing(tmp_path, monkeypatch):
    folder = saved(tmp_path, 2)
    before = contents(tmp_path)

    def full(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(json, "dump", full)
    with pytest.raises(OSError, match=r"Could not write a checkpoint .* No space left"):
        folder.write({}, STATE, {})
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("before", "meanwhile"), [(0, 1), (0, 4), (1, 1), (1, 4)])
def test_a_run_cannot_write_where_another_has_gone_on(tmp_path, before, meanwhile):
    late = saved(tmp_path, before)
    saved(tmp_path, meanwhile, draws=False)
    expected = contents(tmp_path)
    with pytest.raises(OSError, match="another run using it"):
        late.write({"step": 9}, STATE, {})
    assert contents(tmp_path) == expected


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    saved(tmp_path, 1)
    (tmp_path / "save-000001" / "record.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match=r"format 99.* Upgrade"):
        read_last(tmp_path)


def test_what_cannot_be_a_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        Folder(tmp_path / "file")
    with pytest.raises(ValueError, match="local or mounted"):
        Folder("gs://bucket/run")
    with pytest.raises(TypeError, match="path of a folder"):
        Folder(True)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="pip install orbax-checkpoint"):
        Folder(tmp_path)


@pytest.mark.usefixtures("usual_ctrl_c")
@pytest.mark.parametrize("presses", [1, 2])
def test_the_first_ctrl_c_waits_and_the_second_does_not(presses):
    reached = []

    def work():
        with DeferredInterrupt() as interrupt:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            reached.append(interrupt.is_pending)

    with pytest.raises(KeyboardInterrupt):
        work()
    assert reached == [True] * (presses == 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
