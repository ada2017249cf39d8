"""Long work says what it is doing, and how far it has come."""

import logging
import time

import pytest

from gradsweep.tasks.core import notices


@pytest.fixture
def _hasty(monkeypatch, caplog):
    caplog.set_level(logging.WARNING)  # A cluster of an earlier test may have raised it.
    monkeypatch.setattr(notices, "SILENT_SECONDS", 0.02)
    monkeypatch.setattr(notices, "PROGRESS_SECONDS", 0.005)


def wait_for(line, lines):
    deadline = time.monotonic() + 20
    while line not in lines() and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(0.03)  # Long enough to say it again.


def test_quick_work_is_silent(caplog):
    with notices.announced("blinking"):
        time.sleep(0.03)
    assert caplog.messages == []


@pytest.mark.usefixtures("_hasty")
def test_a_line_comes_again_only_with_new_progress(caplog):
    expected = ["gradsweep is counting", "gradsweep is counting: 2 of 3"]
    with notices.announced("counting") as reached:
        wait_for(expected[0], lambda: caplog.messages)
        reached("2 of 3")
        wait_for(expected[1], lambda: caplog.messages)
    assert caplog.messages == expected


@pytest.mark.usefixtures("_hasty")
def test_a_line_that_is_sent_away_is_not_logged(caplog):
    sent = []
    with notices.notices_sent(sent.append), notices.announced("counting"):
        wait_for("gradsweep is counting", lambda: sent)
    assert (sent, caplog.messages) == (["gradsweep is counting"], [])
