import pytest

from support.link import Link


@pytest.fixture
def link(tmp_path):
    """Storage that a test can block. It is unblocked at the end, so that no write hangs."""
    link = Link(tmp_path / "link")
    yield link
    link.unblock()
