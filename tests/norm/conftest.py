import logging

import pytest


@pytest.fixture
def log(monkeypatch, caplog):
    """Turns logging on, and gives a function that returns the lines since its last call."""
    monkeypatch.setenv("QCOMM_LOG", "1")
    monkeypatch.setattr(logging.getLogger("qcomm.backends"), "propagate", True)

    def lines():
        messages = caplog.messages
        caplog.clear()
        return messages

    return lines
