import random
from itertools import pairwise, permutations

from pytest_windtunnel.analysis.wait_circles import endless_circles


def is_endless(needs, circle):
    steps = list(pairwise([*circle, circle[0]]))
    if not all(other in needs[wait] for wait, other in steps):
        return False
    return sum(needs[wait][other] for wait, other in steps) <= 0


def test_each_circle_is_endless_and_none_is_left_over():
    dice = random.Random(1)
    found = 0
    for _ in range(300):
        needs = {}
        for wait in range(5):
            others = dice.sample(range(5), dice.randint(0, 2))
            needs[wait] = {other: dice.choice([-3600, 0, 0, 3600, 86400]) for other in others}
        left = set(needs)
        for circle in endless_circles(needs):
            assert is_endless(needs, circle)
            assert left.issuperset(circle)
            left.difference_update(circle)
            found += 1
        for size in range(1, 6):
            assert not any(is_endless(needs, circle) for circle in permutations(left, size))
    assert found > 100
