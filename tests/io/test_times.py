from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from rnnkit.errors import DataError, OptionError
from rnnkit.io.frequency import infer_frequency
from rnnkit.io.table import Table
from rnnkit.io.times import times_in

BERLIN = ZoneInfo("Europe/Berlin")


def parsed(*cells, order=None, notes=None):
    table = Table("t.csv", "CSV").filled([("time", list(cells))], range(2, len(cells) + 2))
    return times_in(table, table.columns, order, [] if notes is None else notes)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("2024-03-14|2024/3/14|14.03.2024|3/14/2024|3/14/24|20240314|14-Mar-24|2024年3月14日", (2024, 3, 14)),
        ("March 14th, 2024|Thu, 14 Mar 2024|14MAR2024| 2024-03-14 ", (2024, 3, 14)),
        ("2024-03-14T15:30|14/03/2024 15:30:00|3/14/2024 3:30 PM|2024-03-14 15:30:00.000000000", (2024, 3, 14, 15, 30)),
        ("1949-04|Apr-49|April 1949|194904|1949M04|04/1949|1949Q2|Q2 1949|1949-03-31 24:00", (1949, 4, 1)),
        ("2024-W11|2024-W11-1", (2024, 3, 11)),
    ],
)
def test_the_usual_spellings(cells, expected):
    for cell in cells.split("|"):
        assert parsed(cell, order="mdy" if cell == "3/14/24" else None).listed() == [datetime(*expected)], cell


@pytest.mark.parametrize("zone", ["+01:00", "+0100", "+01", " CET", " UTC+01:00"])
def test_an_offset_from_utc(zone):
    (time,) = parsed(f"2024-03-14 15:30:00{zone}").listed()
    assert (time.hour, time.utcoffset()) == (15, timedelta(hours=1))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "01/03/2024", "01/04/2024"], "line 2, column 'time': cannot tell .*--date-order dmy"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "line 4, .*spelled like those above"),
        (["2024-02-28", "2024-02-30"], "line 3, .*'2024-02-30'"),
        (["2024-02-28", ""], "line 3, .*an empty cell"),
        (["2024-02-28 10:00Z", "2024-02-28 11:00"], "line 3, .*other rows have a time zone"),
        (["2024-02-28 10:00", "2024-02-28 25:00"], "line 3, .*a time of day"),
    ],
)
def test_unclear_times_are_refused(cells, message):
    with pytest.raises(DataError, match=message):
        parsed(*cells)


def test_the_order_of_day_and_month_comes_from_the_option_or_from_even_spacing():
    assert parsed("01/02/2024", order="dmy").listed() == [datetime(2024, 2, 1)]
    assert parsed("01/02/2024", order="mdy").listed() == [datetime(2024, 1, 2)]
    cells, notes = [f"01/{month:02}/{year}" for year in (2023, 2024) for month in range(1, 13)], []
    assert parsed(*cells, notes=notes).listed()[1] == datetime(2023, 2, 1)
    assert "day first" in notes[0]


def continued(known, count, given=None):
    """The frequency of these times, and the times that follow them."""
    times = parsed(*known)
    frequency = infer_frequency(times, np.arange(len(known)) > 0, given)
    positions = frequency.positions(times)
    last = frequency.indices(positions, positions[:1], len(known))[0][-1]
    return str(frequency), frequency.moved(times.take(slice(-1, None)), last, last + 1 + np.arange(count)).listed()


@pytest.mark.parametrize("zone", [None, BERLIN])
@pytest.mark.parametrize(
    ("step", "name"),
    [
        *[("YS", "year"), ("QE", "quarter"), ("MS", "month"), ("ME", "month"), ("W-TUE", "week"), ("4W", "4 weeks")],
        *[("D", "day"), ("30D", "30 days"), ("B", "day, on Mon Tue Wed Thu Fri"), ("6h", "6 hours"), ("h", "hour")],
        *[("15min", "15 minutes"), ("100ms", "0.1 seconds"), ("bh", "hour, 8 times a day, on Mon Tue Wed Thu Fri")],
    ],
)
def test_times_go_on_as_in_pandas_over_gaps_and_a_change_of_the_clocks(step, name, zone):
    times = pd.date_range(end="2024-10-28", periods=200, freq=step, tz=zone).to_pydatetime().tolist()
    found, later = continued(times[:40] + times[43:-30], 30)
    assert found == f"every {name}"
    assert [each.isoformat() for each in later] == [each.isoformat() for each in times[-30:]]


def test_offsets_without_a_zone_give_the_right_instants():
    times = pd.date_range("2024-03-30", periods=60, freq="h", tz=BERLIN)
    _, later = continued([each.isoformat() for each in times[:50]], 10)
    assert later == list(times[50:])
    assert later[0].tzinfo == timezone(timedelta(hours=2))


def test_step_numbers_and_a_clock_that_jitters():
    assert continued([10, 20, 40, 50], 2) == ("steps of 10", [60, 70])
    seconds = 300 * np.arange(200) + np.random.default_rng(0).integers(-20, 20, 200)
    assert (
        continued([datetime(2024, 1, 1) + timedelta(seconds=each) for each in seconds.tolist()], 1)[0]
        == "every 5 minutes"
    )


def test_irregular_times_have_no_frequency_unless_one_is_given():
    seconds = np.random.default_rng(0).uniform(0, 86_400 * 3, 200)
    known = [datetime(2024, 1, 1) + timedelta(seconds=each) for each in sorted(seconds)]
    assert infer_frequency(parsed(*known), np.arange(200) > 0, None) is None
    assert continued(known, 1, "daily") == ("every day", [datetime(2024, 1, 4)])
    assert continued(known, 1, "6h") == ("every 6 hours", [datetime(2024, 1, 4)])
    with pytest.raises(OptionError, match="--frequency must be such as 15min"):
        continued(known, 1, "fortnight")
