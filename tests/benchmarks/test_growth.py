import pytest

from benchmarks.chaos.growth import MIN_SAMPLES, trend

SWINGS = [20, 28, 12, 25] * MIN_SAMPLES


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (SWINGS, "flat"),
        ([5, 10, 15, *SWINGS, 90], "flat"),
        ([value + second // 10 for second, value in enumerate(SWINGS)], "grew"),
        (list(range(MIN_SAMPLES - 1)), "too short to tell"),
    ],
)
def test_a_slow_leak_is_told_from_swings_and_warming_up(values, expected):
    assert trend(values, tolerance=4)["trend"] == expected
