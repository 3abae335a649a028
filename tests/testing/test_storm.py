"""The benchmark's storm, in the weather that the simulation does not draw: a backlog that is hours old."""

import pytest

from bench import storm

pytestmark = pytest.mark.usefixtures("no_logs")
STYLES = list(storm.STYLES)
BACKLOGS = [title for title, weather in storm.WEATHERS.items() if weather.backlog_hours]
# Each source meets each weather once, with another style of handler each time.
CASES = [
    (kind, title, STYLES[(row + column) % len(STYLES)])
    for row, kind in enumerate(storm.SOURCES)
    for column, title in enumerate(BACKLOGS)
]


@pytest.mark.parametrize(("kind", "title", "style"), CASES)
def test_an_outage_behind_an_old_backlog_dead_letters_nothing(kind, title, style):
    counts = storm.Storm(storm.SOURCES[kind], storm.WEATHERS[title], 600, 1, style).run()
    assert counts["lost"] == 0
    assert counts["dead letters"] == 0
    assert counts["overtaken"] == 0
