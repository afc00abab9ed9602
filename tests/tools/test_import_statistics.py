"""Dumps that have statistics and no values. What they do not state must never read as clean or equal."""

import math

import duckdb
import numpy as np
import pytest

import steptape
from support.commands import steptape_command, steptape_json
from support.dumps import TIME, write
from support.importing import imported, ops_of

LEAD = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
RECENT = f"""{LEAD},Max Value,Min Value,L2Norm Value
Exp,Default_Exp-op0,5,1,{TIME},input,0,24,float32,"(2,3)",90.5,-1.25,91,
Exp,Default_Exp-op0,5,1,{TIME + 1},output,0,24,float32,"(2,3)",inf,0.286505,inf,
Sub,Default_Sub-op0,6,1,{TIME + 2},input,0,24,float32,"(2,3)",inf,0.286505,inf,
Sub,Default_Sub-op0,6,1,{TIME + 3},output,0,24,float32,"(2,3)",-nan,-nan,nan,
"""
OLD = f"""{LEAD},Max Value,Min Value,Avg Value,Count,Negative Zero Count,Positive Zero Count,NaN Count,\
Negative Inf Count,Positive Inf Count,Zero Count
ReLU,ReLU-op1,0,0,{TIME},output,0,40,float32,"(10)",3,-1,0.25,10,2,3,0,0,0,5
Log,Log-op2,0,0,{TIME + 1},output,0,40,float32,"(10)",1,0,0.5,10,0,2,2,5,0,1
Big,Big-op3,0,0,{TIME + 2},output,0,80000,float32,"(20000)",19999,0,4999.5,20000,0,19999,0,0,0,1
"""


def of(tmp_path, name, text, status=0):
    write(tmp_path / f"{name}-dump/rank_0/Net/0/3/statistic.csv", text)
    return imported(tmp_path / name, tmp_path / f"{name}-dump", status=status)


def test_it_has_what_is_stated_and_no_more(tmp_path):
    trace, _, _ = of(tmp_path, "run", RECENT)
    ops = ops_of(trace, 3)
    assert (ops["Default_Sub-op0"].inputs, ops["Default_Sub-op0"].task) == (("Default_Exp-op0",), 6)
    fed = trace.tensor("Default_Exp-op0/input-0", 3)
    s = fed.summary
    assert (fed.shape, s.min, s.max, s.l2, s.nan, s.zero, s.fingerprint) == ((2, 3), -1.25, 90.5, 91, 0, None, None)
    assert math.isnan(s.mean)
    with pytest.raises(steptape.NotRecorded, match="only some of its statistics"):
        fed.values()
    s = trace.tensor("Default_Exp-op0", 3).summary
    assert (s.positive_inf, s.non_finite_counted, s.min, math.isnan(s.max)) == (1, False, 0.286505, True)
    shown = steptape_json("show", tmp_path / "run", fed.name, "--step", 3)["summary"]
    assert (shown["max"], shown["mean"], shown["zero"], shown["fingerprint"]) == (90.5, None, None, None)
    assert [link.tensor for link in trace.why("Default_Sub-op0").chain] == ["Default_Sub-op0", "Default_Exp-op0"]
    assert "some +Inf" in steptape_command("check", tmp_path / "run", status=1).stdout
    assert steptape_json("verify", tmp_path / "run")["gaps"] == []


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        ("max_gt(param=90) on *input-0", 1),
        ("max_gt(param=91) on *input-0", 0),
        ("nan on *input-0", 0),
        ("mean_gt(param=1e9) on *input-0", 3),
        ("sd_lt(param=0) on *input-0", 3),
        ("tensor_all_zero(zero_percentage_ge=50) on *input-0", 3),
        ("tensor_too_large(abs_mean_gt=1, max_gt=1) on *input-0", 1),
        ("tensor_range(range_start_inclusive=0, range_end_inclusive=99, range_percentage_lt=50) on *input-0", 3),
        ("tensor_range(range_start_inclusive=-2, range_end_inclusive=99, range_percentage_lt=50) on *input-0", 0),
        ("inf on Default_Sub-op0", 3),
        ("nan on Default_Sub-op0", 1),
    ],
)
def test_rules_have_three_answers(tmp_path, rule, status):
    of(tmp_path, "run", RECENT)
    steptape_command("check", tmp_path / "run", "--watch", rule, status=status)


def test_the_columns_of_older_releases(tmp_path):
    trace, _, _ = of(tmp_path, "run", OLD)
    s = trace.tensor("ReLU-op1", 3).summary
    assert (s.mean, s.negative, s.zero, s.count) == (0.25, 2, 5, 10)
    s = trace.tensor("Log-op2", 3).summary
    assert (s.nan, s.negative_inf, s.non_finite_counted) == (2, 5, True)
    assert math.isnan(trace.tensor("Big-op3", 3).summary.mean)  # What it states is the mean of the first half.


def test_equal_statistics_are_not_equal_values(tmp_path):
    def with_checksum(checksum):
        return "".join(f"{line.rstrip(',')},{checksum if i else 'MD5'}\n" for i, line in enumerate(RECENT.splitlines()))

    texts = {"a": RECENT, "b": RECENT, "c": RECENT.replace("90.5", "90.6")}
    texts |= {"d": with_checksum("ab" * 16), "e": with_checksum("AB" * 16), "f": with_checksum("cd" * 16)}
    texts |= {"g": with_checksum("cd" * 20).replace("MD5", "SHA1"), "h": OLD, "i": OLD.replace(",2,2,5,", ",2,3,4,")}
    for name, text in texts.items():
        of(tmp_path, name, text)
    for other, one, status in (
        ("b", "a", 3),
        ("c", "a", 1),
        ("d", "a", 3),
        ("e", "d", 0),
        ("f", "d", 1),
        ("g", "d", 3),
        ("i", "h", 1),
    ):
        steptape_command("diff", tmp_path / one, tmp_path / other, status=status)


def test_statistics_against_values(tmp_path):
    of(tmp_path, "stated", f'{LEAD},Max Value,Min Value\nA,A-op0,0,0,{TIME},output,0,8,float32,"(2)",0.333333,0\n')
    for name, largest, status in (("near", 1 / 3, 3), ("far", 0.3334, 1)):
        with steptape.Recorder(tmp_path / name) as rec, rec.step(3):
            rec.op("A-op0", type="A", graph="0", outputs=np.float32([0, largest]))
        steptape_command("diff", tmp_path / "stated", tmp_path / name, status=status)


@pytest.mark.parametrize(
    "saved",
    [
        RECENT.replace("\n", "\r\n").encode("utf-8-sig"),
        RECENT.replace(",", "\t").replace("2\t3", "2,3"),
        "sep=;\n" + RECENT.replace(",", ";").replace("2;3", "2,3").replace(".", ",") + ";;;\n\n",
        RECENT.replace(",\n", "\n").upper().replace("DEFAULT_EXP-OP", "Default_Exp-op"),
        RECENT.replace(str(TIME), "1.7E+15"),
    ],
    ids=["Windows", "tabs", "a European spreadsheet", "capitals", "a rounded time"],
)
def test_it_reads_alike_however_it_was_saved(tmp_path, saved):
    s = of(tmp_path, "run", saved)[0].tensor("Default_Exp-op0/input-0", 3).summary
    assert (s.count, s.min, s.max, s.l2) == (6, -1.25, 90.5, 91)


def test_a_table_that_is_not_utf8_is_named(tmp_path):
    _, causes, _ = of(tmp_path, "run", RECENT.encode("utf-16"), status=2)
    assert causes == {"statistic.csv": "it is not UTF-8 text, from line 1 on. Save it as UTF-8"}


def test_a_cut_row_is_named(tmp_path):
    trace, causes, _ = of(tmp_path, "run", RECENT[:-12], status=1)
    assert causes == {"statistic.csv": "line 5: it is cut short"}
    assert not trace.tensor("Default_Sub-op0", 3).has_summary
    assert (
        "line 5"
        in steptape_command(
            "check", trace.path, "--watch", "max_gt(param=1e9) on Default_Exp-op0/input-0", status=3
        ).stdout
    )


def test_a_formatted_number_is_named_and_not_guessed(tmp_path):
    _, causes, _ = of(tmp_path, "run", RECENT.replace("90.5", '"1,090.5"'), status=1)
    assert causes == {"statistic.csv": "line 2: its max value is '1,090.5'. Save numbers plainly, as in -1234.5"}


def test_counts_that_are_not_known_stay_so_in_exports(tmp_path):
    trace, _, _ = of(tmp_path, "run", RECENT)
    for suffix in ("csv", "parquet"):
        trace.export(tmp_path / f"table.{suffix}", format=suffix)
        query = f"SELECT nan, positive_inf FROM '{tmp_path}/table.{suffix}' WHERE tensor = 'Default_Sub-op0'"
        assert duckdb.sql(query).fetchall() == [(1, None)]


def test_values_go_before_statistics(tmp_path):
    write(tmp_path / f"run-dump/rank_0/Net/0/3/ReLU.ReLU-op1.0.0.{TIME}.output.0.DefaultFormat.npy", np.float32([4]))
    trace, _, _ = of(tmp_path, "run", OLD)
    assert (len(trace.step(3).ops), trace.tensor("ReLU-op1", 3).values()[0]) == (3, 4)
