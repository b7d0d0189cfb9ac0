import pytest

from suresave import Best, Every, Last
from suresave.policy.forecast import forecast


@pytest.mark.parametrize(
    ("rules", "every", "total", "words"),
    [
        ([Last(3)], 100, None, "At most 4 will exist at a time (4.0 GB), which fits"),
        ([Last(3), Best("a", 2)], 100, 200, "At most 2 "),
        ([Last(1), Every(150), Every(600)], 100, 3000, "At most 12 will exist"),
        ([Last(9), Best("a", 2)], None, None, "hold 10. Keep fewer, or free 2.0 GB."),
        ([Last(1), Every(500)], 100, None, "full at about step 4,500"),
    ],
)
def test_the_forecast(rules, every, total, words):
    assert words in forecast(10**9, rules, every, total, 10**10).text


@pytest.mark.parametrize(
    ("room", "fits", "words"),
    [(25, True, "has room for 2."), (9, False, "has room for 0."), (None, True, "does not say")],
)
def test_without_rules_it_says_how_many_fit(room, fits, words):
    outlook = forecast(10, [], None, None, room)
    assert (outlook.fits, words in outlook.text) == (fits, True)
