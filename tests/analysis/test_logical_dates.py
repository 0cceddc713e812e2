import random

from pytest_windtunnel.analysis import logical_dates


def test_two_crons_meet_exactly_when_a_search_of_every_hour_says_so():
    dice = random.Random(5)
    for _ in range(25):
        sides = [(dice.sample(range(24), 3), dice.sample(range(7), 2)) for _ in range(2)]
        delta = dice.randrange(-30, 30)
        # Hours of a week that starts on a Sunday, as cron's does.
        ours, theirs = ({day * 24 + hour for hour in hours for day in days} for hours, days in sides)
        series = [
            [
                {
                    "cron": f"0 {','.join(map(str, hours))} * * {','.join(map(str, days))}",
                    "zone": "UTC",
                    "back": 0,
                }
            ]
            for hours, days in sides
        ]
        expected = any((hour - delta) % 168 in theirs for hour in ours)
        assert logical_dates.ever_meet(*series, delta * 3600) == expected, (series, delta)
