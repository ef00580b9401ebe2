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


def with_column(values, separator=","):
    rows = [("x", "clicked"), *zip(values, "010", strict=True)]
    return "\n".join(map(separator.join, rows))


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
        CLEAN.replace("\n", ",\n").replace("clicked,", "clicked"),
        CLEAN.replace("\n", ",\n"),
        "\n" + CLEAN.replace("clicked", "CLICKED "),
        CLEAN.replace(",", ", ").replace("phone", '"phone"'),
    ],
    ids=[
        *("clean", "Windows", "semicolons", "tabs", "spaces", "words", "index"),
        *("one more field", "one more column", "header", "quotes"),
    ],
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
        (CLEAN.replace("31.5,phone", '31.5,"phone').replace("27,phone", '27,phone"'), "in line 2"),
        (CLEAN.replace("desk", '"desk'), "stray quote in line 3"),
        (CLEAN.replace("\n", ",7\n").replace("clicked,7", "clicked"), "4 fields, and line 2 has 5"),
        (CLEAN.replace("44,desk,1", "44,1"), "4 fields, and line 3 has 3"),
        (CLEAN.replace("\n", ",\n").replace("44", "1,044"), "Column 5 has no name.* line 3"),
        (CLEAN.replace("new_ad", "clicked"), "Two columns are named 'clicked'"),
        (CLEAN.replace("new_ad", "age "), "Two columns are named 'age'"),
        (with_column(["1.200", "950", "950"], ";"), "'1.200' .* ambiguous"),
        (with_column(["1.200", "2.500", "1.200"], "\t"), "'1.200' .* ambiguous"),
        (with_column(["1,5", "2,5", "1,5"], ";"), "'1,5' .* a number is needed"),
        (with_column(["$5", "$7", "$5"]), r"'\$5' .* a number is needed"),
        (with_column(["5 kg", "7 kg", "5 kg"]), "'5 kg' .* no unit"),
        (with_column(["5", "no", "7"]), "'no' .* a number is needed"),
        (with_column(["yes", "NA", "no"]), "'NA' .* gaps"),
        (with_column(["Paris", "#REF!", "Rome"]), "'#REF!' .* a gap"),
        (with_column(["1", "1.0", "1"]), "No column beside 'clicked' varies"),
    ],
)
def test_unusable_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Paris", "Nice", "PARIS"], {"x=Paris": [1, 0, 1]}),
        (["Ze\u0301", "Al", "Z\u00e9."], {"x=Z\u00e9": [1, 0, 1]}),
        (["NO", "DE", "SE"], {"x=NO": [1, 0, 0], "x=SE": [0, 0, 1]}),
        (["18-24", "25-64", "65+"], {"x=25-64": [0, 1, 0], "x=65+": [0, 0, 1]}),
        (["A+", "A-", "A+"], {"x=A-": [0, 1, 0]}),
        (["1.200", "0.95", "3"], {"x": [1.2, 0.95, 3]}),
        (["TRUE", "false", "1"], {"x": [1, 0, 1]}),
    ],
)
def test_what_a_column_becomes(tmp_path, values, expected):
    assert read(tmp_path, with_column(values, ";"))[0].to_dict("list") == expected


def test_a_treatment_in_words_goes_by_its_columns_name(tmp_path, example):
    table, _ = read(tmp_path, CLEAN)
    assert example("click_through").choose_treatment(table, "Device") == "device=phone"


@pytest.mark.slow(optimised=False)
def test_the_gallery_is_small_enough_for_the_readme(tmp_path):
    run("gallery.py", tmp_path / "gallery.png")
    assert 50_000 < (tmp_path / "gallery.png").stat().st_size < 150_000
