import pytest

from tests.report.browser import browser_or_skip


@pytest.fixture
def fit(whole_fit):
    return whole_fit


@pytest.fixture(scope="module")
def browser():
    yield from browser_or_skip()


@pytest.fixture
def show(browser):
    """Opens a page. Any error of its scripts, and any request that it makes, fails the test."""
    yield browser.open
    assert browser.close_pages() == []
