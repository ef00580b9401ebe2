import re

import numpy as np
import pytest

from examples.regression_table import TableError, read_table
from tests.examples.running import run

CLEAN = "new_ad,age,device,clicked\n0,31.5,phone,0\n1,44,desk,1\n1,27,phone,0\n"


def read(tmp_path, text):
    path = tmp_path / "visits.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, "clicked")


@pytest.mark.slow
def test_the_demo_covers_the_true_lift():
    output = run("click_through.py")
    lower, upper, truth = map(
        float, re.search(r"interval (\S+)% to (\S+)%; the true lift is (\S+)%", output).groups()
    )
    assert lower < truth < upper
    assert "Agrees with NUTS" in output


@pytest.mark.slow
def test_a_users_file(tmp_path):
    # The rate is 0.2 without the treatment and 0.3 with it.
    rows = [f"{ad},{'yes' if i % 10 < 2 + ad else 'no'}" for ad in (0, 1) for i in range(1000)]
    (tmp_path / "ads.csv").write_text("\n".join(["banner,bought", *rows]))
    output = run("click_through.py", tmp_path / "ads.csv", "bought")
    assert float(re.search(r"Lift of banner: (\S+)%", output)[1]) == pytest.approx(50, abs=3)


@pytest.mark.slow(optimised=False)
def test_only_the_tuned_step_is_ok(tmp_path):
    output = run("step_size.py", tmp_path / "steps.png")
    assert re.findall(r"ok: (\w+)", output) == ["False", "False", "True"]
    assert (tmp_path / "steps.png").stat().st_size > 0


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ") + "\n,,,\n",
        CLEAN.replace(",0\n", ",No\n").replace(",1\n", ",YES\n"),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    ],
    ids=["clean", "Windows", "semicolons", "tabs", "spaces", "words", "index"],
)
def test_files_as_people_save_them(tmp_path, text):
    table, outcome = read(tmp_path, text)
    assert list(table) == ["new_ad", "age", "device=phone"]
    np.testing.assert_array_equal(table, [[0, 31.5, 1], [1, 44, 0], [1, 27, 1]])
    np.testing.assert_array_equal(outcome, [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("44", ""), "'age' holds '' in data row 2"),
        (CLEAN.replace(",", ";").replace("31.5", "31,5"), "'31,5'.*decimal point"),
        (CLEAN.replace("clicked", "click"), "no column 'clicked'"),
        (CLEAN.replace(",1\n", ",2\n"), "both 0 and 1"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "cannot be read"),
    ],
)
def test_unusable_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, text)


@pytest.mark.slow(optimised=False)
def test_the_gallery_is_small_enough_for_the_readme(tmp_path):
    run("gallery.py", tmp_path / "gallery.png")
    assert 50_000 < (tmp_path / "gallery.png").stat().st_size < 150_000
