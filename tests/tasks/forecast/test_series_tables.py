import numpy as np
import pandas as pd
import polars as pl
import pytest

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions
from rnnkit.io.frequency import Frequency
from rnnkit.tasks.forecast import ForecastOptions
from rnnkit.tasks.forecast.reader import read_series
from rnnkit.tasks.forecast.seasons import find_seasons

DAYS = pd.date_range("2024-01-12", periods=6)
WIDE = pd.DataFrame({"date": DAYS, "north": [1, 2, 3, 4, 5, 6.5], "south": [0, 0, 7, 0, 1, 0]})
LONG = WIDE.melt("date", var_name="store", value_name="sales")
EXPECTED = {"north": [1, 2, 3, 4, 5, 6.5], "south": [0, 0, 7, 0, 1, 0]}


def read(source, training=None, **options):
    return read_series(source, ReadOptions(**options), ForecastOptions(**training or {}))


def values(data):
    return {each.series.id: [None if np.isnan(x) else x for x in each.series.values] for each in data.examples}


@pytest.mark.parametrize(
    "form",
    [
        lambda: WIDE,
        lambda: WIDE.set_index("date"),
        lambda: WIDE.set_index("date").to_period(),
        lambda: WIDE.to_dict("list"),
        lambda: WIDE[::-1].to_csv(),
        lambda: WIDE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda: WIDE.assign(year=2024, month=1, day=DAYS.day).drop(columns="date"),
        lambda: WIDE.assign(date=range(45_303, 45_309)),
        lambda: LONG.sample(frac=1, random_state=0),
        lambda: LONG.astype({"store": "category"}).to_dict("records"),
        lambda: pl.from_pandas(LONG),
        lambda: LONG.assign(id=range(12), note="ok").to_csv(index=False, date_format="%m/%d/%Y"),
        lambda: LONG.assign(price=np.arange(12.5, 24)).set_index(["store", "date"]),
    ],
)
def test_every_layout_gives_the_same_series(form, write):
    data = read(write("t.csv", source) if isinstance(source := form(), str) else source)
    assert values(data) == EXPECTED
    assert data.examples[0].series.times.listed() == list(DAYS)
    assert "2 series, every day" in data.notes


def test_numbers_alone_are_series(write):
    assert values(read([3, 1, None, 4])) == {"value": [3, 1, None, 4]}
    assert values(read(np.array([[1, 2, 3], [4, 5, 6]]))) == {0: [1, 2, 3], 1: [4, 5, 6]}
    assert values(read(write("t.txt", "3\n1\n4\n"))) == {"column 1": [3, 1, 4]}
    assert values(read(pd.Series([3, 1], DAYS[:2], name="x"))) == {"x": [3, 1]}


def test_several_ids_and_several_values():
    table = pd.concat([LONG.assign(item=item, cost=item) for item in (1, 2)])
    assert list(values(read(table))) == ["north/1", "south/1", "north/2", "south/2"]
    assert list(values(read(table, label_column=["sales", "cost"])))[:2] == ["north/1/sales", "north/1/cost"]


def test_ids_that_are_nearly_the_same_are_pointed_out():
    assert "'North' and 'north' are alike" in read(LONG.assign(store=["North", *LONG.store[1:]])).warnings[0]


def test_gaps_are_masked_and_counted(write):
    data = read(write("t.csv", "t,y\n1,5\n2,NA\n3,6\n6,7\n7,8\n"))
    assert values(data) == {"y": [5, None, 6, None, None, 7, 8]}
    assert data.notes[-1] == "3 of 7 steps have no value and are masked; 2 of them have no row"


def test_repeated_times():
    twice = pd.concat([WIDE, WIDE[2:3].assign(north=10)])
    with pytest.raises(DataError, match=r"row 7: the time 2024-01-14 repeats .* --combine sum"):
        read(twice)
    assert [values(read(twice, {"combine": way}))["north"][2] for way in ("sum", "mean", "last")] == [13, 6.5, 10]
    assert values(copied := read(pd.concat([WIDE, WIDE[2:3]]))) == EXPECTED
    assert "2024-01-14 repeats" in copied.warnings[0]

    local = pd.date_range("2024-10-26", periods=48, freq="h", tz="Europe/Berlin").tz_localize(None)
    autumn = read(pd.DataFrame({"time": local, "y": np.arange(48)}))
    assert values(autumn)["y"][25:28] == [25, 26.5, 28]
    assert "2024-10-27 02:00:00 repeats" in autumn.warnings[0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,shelf,y\n1,1,5\n1,2,6\n2,1,7\n2,2,8\n", {}, "tell the series apart with --id-column shelf"),
        ("t,store,a,b\n1,x,5,1\n1,z,6,2\n2,x,7,3\n2,z,8,4\n", {}, "which of the columns 'a', 'b' holds the values"),
        ("t,y\n1,5\n2,6\n3,7\n900000000,8\n", {}, "line 5: the time 900000000 is 899,999,997 steps after 3"),
        ("t,y\n1,5\n2,six\n3,7\n", {}, "line 3, column 'y': expected a finite number"),
        ("t,y\n1,\n2,\n", {}, "every value is missing"),
        ("t,y\n", {}, "there are no rows"),
        ("t,y\n1,5\n2,6\n", {"label_column": "sales"}, "--label-column must be one of 't', 'y'"),
        ("t,name\n1,a\n2,b\n", {}, "expected a column of numbers"),
    ],
)
def test_a_table_that_is_unclear_gets_a_message(text, options, message, write):
    with pytest.raises(DataError, match=message):
        read(write("t.csv", text), **options)


def test_seasons_come_from_the_calendar_or_from_the_values():
    random, steps = np.random.default_rng(0), np.arange(1500)
    noise, counted, hourly = random.normal(size=1500), Frequency("number", 1), Frequency("microsecond", 3600e6)
    assert find_seasons([noise], hourly, None) == (24, 168)
    assert find_seasons([noise], counted, None) == find_seasons([noise.cumsum()], counted, None) == (1,)
    assert find_seasons([noise + 3 * np.sin(steps * 2 * np.pi / 17)], hourly, None)[0] == 17
    office = random.uniform(0, 20, 24)[steps % 24] * np.where(steps // 24 % 7 < 5, 1, 0.5)
    assert find_seasons([office + noise + steps / 100], counted, None) == (24, 168)
    assert find_seasons([office], hourly, 1) == (1,)
