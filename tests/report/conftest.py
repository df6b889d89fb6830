import pytest

from tests.report.browser import Browser


@pytest.fixture
def fit(whole_fit):
    return whole_fit


@pytest.fixture(scope="module")
def browser():
    if not Browser.executable():
        pytest.skip("needs Chromium")
    browser = Browser()
    yield browser
    browser.close()


@pytest.fixture
def show(browser):
    """Opens a page. Any error of its scripts, and any request that it makes, fails the test."""
    yield browser.open
    assert browser.close_pages() == []
