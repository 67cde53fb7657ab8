from rsrepro.runs.cost import Cost, Timing, table_speeds

SIZE = {"params": 1, "params_unfused": 1, "gflops": 1, "device": "Chip"}


def row(busy=(), **fps):
    timings = [Timing(sitting=s, setup="Chip", fps=v, network_ms=1, was_busy=s in busy) for s, v in fps.items()]
    return [Cost(**SIZE, fps=None, timings=timings)]


def shown(*rows):
    speeds = table_speeds(rows)
    return [timing and timing.fps for timing in speeds.timings], speeds.problem


def test_a_shared_baseline_has_the_speed_of_each_tables_own_sitting():
    baseline, p2, other = row(monday=50, tuesday=36), row(monday=40), row(tuesday=30)
    assert shown(baseline, p2, []) == ([50, 40, None], "")
    assert shown(baseline, other) == ([36, 30], "")
    assert shown(baseline, p2, other) == ([36, None, 30], "not all rows were timed together")


def test_a_busy_sitting_is_never_shown():
    assert shown(row(["b"], a=50, b=9), row(["b"], a=40, b=9)) == ([50, 40], "")
    speeds, problem = shown(row(["b"], a=50, b=9), row(["b"], b=9))
    assert speeds == [None, None] and "too busy" in problem


def test_older_records_are_one_sitting_for_each_device():
    seeds, elsewhere = [Cost(**SIZE, fps=fps) for fps in (10, 20, 90)], [Cost(**SIZE | {"device": "Z"}, fps=5)]
    assert shown(seeds, seeds[:1], elsewhere) == ([20, 10, None], "not all rows were timed together")
