"""Tables as R, Excel, MATLAB and pandas save them are read exactly, or refused with their cause."""

import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from gamp_jax.cli import tables
from gamp_jax.cli.tables import read_table

TABLE = np.array([[1.5, -2.0, 3.25], [0.5, 1000.75, -1.0], [2.0, 0.125, 4.5], [-7.5, 3.0, 0.0]])
CLEAN = "\n".join(",".join(map(str, row)) for row in TABLE.tolist())
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",", " ")


def framed(text, before=("",) * 4, after=("",) * 4):
    return "\n".join(map("".join, zip(before, text.splitlines(), after, strict=True)))


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "table.csv", **options)

    return read


HEADERLESS = {
    "thousands": EUROPEAN.replace("1000", "1.000"),
    "a title": "Design matrix\n" + SPACED,
    "a year": "2024,,\n" + CLEAN,
    "a long title": "one, two, three, four\n" + CLEAN,
    "quoted thousands": CLEAN.replace("1000.75", '"1,000.75"').replace("-", "−"),
    "comments": "# from the lab of 2024\n#######\n" + SPACED.replace("\n", '\n#a 5" note\n', 1),
    "a row commented out": CLEAN.replace("\n", "\n#9.5,1,1\n# 9,1,1\n", 1),
    "tabs": "Title\t\t\n" + EUROPEAN.replace(";", "\t"),
    "bars": "| " + CLEAN.replace(",", " | ").replace("\n", " |\n| ") + " |",
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "commas and spaces": CLEAN.replace(",", ", "),
    "old line ends": CLEAN.replace("\n", "\r"),
    "save -ascii": "\n".join("".join(f"{x:16.7e}" for x in row) for row in TABLE),
    "save -ascii -tabs": "\n".join("".join(f"{x:16.7e}\t" for x in row) for row in TABLE),
    "classes in words": framed(CLEAN, after=[",oak", ",oak", ",elm", ",elm"]),
    "formats": '$1.50,(2.00),325%\n$0.50,"1,000.75",-100%\n$2.00,0.125,450%\n-$7.50,3,0%',
}
HEADED = {
    "Excel": "\ufeffa,b,c\r\n" + CLEAN.replace("\n", "\r\n"),
    "Excel's spare cells": "sep=;\na;b;c;;\n" + EUROPEAN.replace("\n", ";;\n;;;;\n") + ";;\n;;;;",
    "units": "a;b;c\nkg;-;s\n" + EUROPEAN.replace("1000", "1\u00a0000"),
    "titles": "Results, 2026\nSamples:,4\nby Ann, Bo, Cy\n\na,b,c\n\n" + CLEAN,
    "NumPy": "# a,b,c\n" + CLEAN,
    "an unclean header": ' a ,"b" , c,\n' + CLEAN,
    "write.csv": '"","a","b","c"\n' + framed(CLEAN, [f'"{k}",' for k in (2, 3, 5, 8)]),
    "write.csv2": '"";"a";"b";"c"\n' + framed(EUROPEAN, [f'"Fiat {k}";' for k in range(4)]),
    "write.table": '"a" "b" "c"\n' + framed(SPACED, ['"7" ', '"x y" ', r'"a \"b c\"" ', '"1" ']),
    "write.table unquoted": "a b c\n" + framed(SPACED, ["1 ", "2 ", "3 ", "4 "]),
    "R's empty notes": "a,b,c,note\n" + framed(CLEAN, after=[",NA"] * 4),
    "pandas twice": ",Unnamed: 0,a,b,c\n" + framed(CLEAN, [f"{k},{9 - k}," for k in range(4)]),
    "identifiers": "ID,a,b,c\n" + framed(CLEAN, ["107,", "52,", "11,", "90,"]),
    "orders": "#,a,b,c\n" + framed(CLEAN, ["#107,", "#52,", "#7 Main St,", "#90,"]),
    "dates": "day;a;b;c\n" + framed(EUROPEAN, [f"0{k}.02.2024;" for k in range(1, 5)]),
    "notes": "a,b,c,note\n"
    + framed(CLEAN, after=[',"one, two\n3,4,5"', ",", ',5" nail; #2', ",7"]),
}


@pytest.mark.parametrize("case", HEADERLESS | HEADED)
def test_a_table_as_people_save_it_equals_the_clean_one(read, case):
    table = read((HEADERLESS | HEADED)[case])
    np.testing.assert_array_equal(table.values, TABLE)
    assert table.names == (list("abc") if case in HEADED else None)


def test_what_is_not_used_is_listed(read):
    text = "Houses\nid,a,b,c,note\n,kg,m,s,\n" + framed(
        CLEAN, ["A,", "B,", "C,", "D,"], [",ok"] * 4
    )
    table = read(text + "\n# the end", target="B")
    assert (table.left_out, table.skipped_lines, table.target) == (["id", "note"], [1, 3, 8], 1)


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}])
def test_a_frame_that_pandas_wrote_is_read_to_the_last_bit(read, monkeypatch, options):
    monkeypatch.setattr(tables, "_MOST_ROWS", 7)
    rng = np.random.default_rng(0)
    x = rng.standard_normal(40) * 10.0 ** rng.integers(-30, 30, 40)
    frame = pd.DataFrame(
        {"x": x, "flag": x > 0, "count": rng.integers(9, size=40), "z": x * 1j + 1}
    )
    table = read(frame.assign(note='say "a",\nb; c')[x < 1].to_csv(**options))
    np.testing.assert_array_equal(table.values, frame[x < 1].to_numpy(complex))
    assert (table.names, table.left_out) == (list(frame), ["column 1", "note"])


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("1+2i,0-1.5i\n3+0i,-1e-05+2.5e+03i", {}, [[1 + 2j, -1.5j], [3, -1e-5 + 2500j]]),
        (" (1.0e+00+2.0e+00j)  (0.0e+00-1.5e+00j)\n" * 2, {}, [[1 + 2j, -1.5j]] * 2),
        ("a;b\nTRUE;1,5-2i\nFALSE;2", {}, [[1, 1.5 - 2j], [0, 2]]),
        ("y\nTrue\nFalse", {}, [[1], [0]]),
        ("1,5\n2,25", {"decimal": ","}, [[1.5], [2.25]]),
        ("1,5\n2,25", {"decimal": "."}, [[1, 5], [2, 25]]),
        ("1.500;2\n3;4.250", {"decimal": ","}, [[1500, 2], [3, 4250]]),
        ("a;b\n1.500;2\n" + "1;2\n" * 2000 + "1;0,5", {}, [[1500, 2], *[[1, 2]] * 2000, [1, 0.5]]),
        ("0,1,2\n5,6,7.5", {"header": True}, [[5, 6, 7.5]]),
        ("0,1,2\n5,6,7.5", {"header": False}, [[0, 1, 2], [5, 6, 7.5]]),
        (",0,1\n0,5,6\n1,7,8", {}, [[5, 6], [7, 8]]),
        ("y,400,410\n5,6,7", {"target": "Y"}, [[5, 6, 7]]),
        (
            "y,a\nNA,1\n,2\n5,3",
            {"target": "y", "allow_missing": True},
            [[np.nan, 1], [np.nan, 2], [5, 3]],
        ),
        ("Größe\n1\n2".encode("cp1252"), {"encoding": "cp1252", "target": "GRÖSSE"}, [[1], [2]]),
        ("a\tb\n1\t2".encode("utf-16"), {"encoding": "utf-16"}, [[1, 2]]),
        (f"a,b\n{10**30},1\n2,{2**63}", {}, [[1e30, 1], [2, 2.0**63]]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_values_of_every_kind(read, text, options, values):
    np.testing.assert_array_equal(read(text, **options).values, values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n2,25", "line 1: 1,5 may be one number or two"),
        ("Price, EUR\n1,5\n2,25", "one number or two"),
        ("1,500;2\n3;4,250", "line 1: 1,500 may be a fraction or thousands"),
        ("a;b\n1,5;2\n3;4.25", "line 3: value 2 .b. '4.25' is not a number with the decimal mark"),
        ("0,1,2\n" + CLEAN, "--header or --no-header"),
        ("y,400,410\n" + CLEAN, "--header or --no-header"),
        ("sample,400,410\nA1,1,2\nA2,3,4", "--header or --no-header"),
        (",a\n3.5,0.5\n7,0.25", "may be an index or data"),
        (CLEAN.replace("0.125", ""), "line 3: value 2 is empty"),
        (CLEAN.replace("-2.0", "n/a"), "line 1: value 2 'n/a' is not a number"),
        (CLEAN.replace("0.125", "O.125"), "line 3: value 2 'O.125' is not a number"),
        (CLEAN.replace("0.125", "Inf"), "line 3: value 2 'Inf'"),
        ("NA,NA,3\n" + CLEAN, "line 1: value 1 'NA'"),
        (CLEAN + "\n1,2", "line 5: there are 2 values, not 3"),
        (CLEAN.replace("1000", "1,000"), "line 2: there are 4 values, not 3"),
        ("y,a\n5,\n1.5,2", "line 2: value 2 .a. is empty"),
        ("5,\n1.5,2\n3,4", "line 1: value 2 is empty"),
        ("y,a\n########,1\n1.5,2", "line 2: value 1 .y. '########' .* Widen the column"),
        ("y;a\n1;2\n#¡VALOR!;1\n1,5;2", "line 3: value 1 .y. '#¡VALOR!'"),
        ("y\n1\n########\n2", "line 3"),
        ("y\n1.5x\n1\n2", "line 2"),
        ("y\nabout 1.5\n1\n2", "line 2"),
        ('y\n""\n1\n2', "line 2: value 1 .y. is empty"),
        ("y note\n1 a\n######## b\n2 c", "line 3"),
        ("y,a\n1,2\n#N/A,#DIV/0!\n3,4", "line 3"),
        ("y,a\n1,########\n2,########", "line 2: value 2"),
        ("a,b\n1,2\na,b\n3,4", "line 3: value 1 .a. 'a'"),
        ('a,b,note\n1,2,"x\ny"\n3,,z', "line 4: value 2"),
        ('a,b,note\n1,2,"open\n3,4,z', "line 2: a quote"),
        ("town,a\nLeeds,1\nYork,2\nTotal,3", "line 4: the row 'Total'"),
        ("a,b\n", "holds no numbers"),
        ("Größe\n1".encode("cp1252"), "is not UTF-8 text.*--encoding"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("target", "message"),
    [("prize", "Did you mean price"), ("A", "2 columns are called"), ("note", "line 2: value 4")],
)
def test_a_target_that_cannot_be_used_is_refused(read, target, message):
    with pytest.raises(ValueError, match=message):
        read("price,a,a,note\n1,2,3,ok", target=target)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It needs a named pipe.")
def test_a_table_is_read_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[CLEAN]).start()
    np.testing.assert_array_equal(read_table(pipe).values, TABLE)


def test_a_table_takes_a_few_times_the_memory_of_its_numbers(tmp_path):
    values = np.random.default_rng(0).standard_normal((10_000, 40))
    np.savetxt(tmp_path / "large.csv", values, delimiter=",")
    tracemalloc.start()
    try:
        table = read_table(tmp_path / "large.csv")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(table.values, values)
    assert peak < 3 * values.nbytes


def test_pandas_is_imported_only_for_a_table():
    code = "import sys, gamp_jax.cli.solving; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("kind", "after"), [("sum", ""), ("mean", ""), ("mean", "sd,1,2,3\n")])
def test_a_row_that_summarises_the_others_is_refused_whatever_its_label(read, kind, after):
    values = np.random.default_rng(0).uniform(1, 9, (20, 3)).round(2)
    frame = pd.DataFrame(values, columns=list("abc")).assign(site=[f"s{k:02}" for k in range(20)])
    text = frame.pivot_table(index="site", aggfunc=kind, margins=True).to_csv()
    with pytest.raises(ValueError, match=f"line 22.* the {kind} of those above"):
        read(text + after)
    np.testing.assert_array_equal(read(text.replace("All", "# All")).values, values)
