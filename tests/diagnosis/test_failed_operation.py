import pytest

from suresave import loading, saving
from suresave.diagnosis import parsing
from suresave.storage import writer
from tests.diagnosis.logs import NO_SPACE, crash


@pytest.mark.parametrize(
    ("path", "activity"),
    [
        # As the first release had them.
        ("suresave/saving.py", "saving"),
        ("suresave/storage/replacement.py", "saving"),
        ("suresave/loading.py", "loading"),
        *(
            (f"{module.__name__.replace('.', '/')}.py", activity)
            for module, activity in [(saving, "saving"), (writer, "saving"), (loading, "loading")]
        ),
    ],
)
def test_a_frame_of_suresaves_own_tells_a_save_from_a_load(path, activity):
    log = parsing.parse(enumerate(crash(NO_SPACE, f"{path} f g()").splitlines(), 1))
    assert [event.activity for event in log.events if event.kind] == [activity]
