"""Drives the system's Chromium. It can reach nothing but local files."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

# What Plotly has drawn, by metric: each trace, and the labels of both axes.
DRAWN = """() => Object.fromEntries([...document.querySelectorAll(".chart")].map((card) => {
  const plot = card.querySelector(".plot");
  const ticks = (axis) => [...plot.querySelectorAll(`.${axis}tick text`)].map((tick) => tick.textContent);
  const traces = plot.data.map(({ meta, x, y, error_y, line }) => ({ meta, x, y, error: error_y?.array, line }));
  const marks = plot.layout.shapes?.map((shape) => shape.x0) ?? [];
  return [card.dataset.metric, { traces, marks, axis: plot.layout.yaxis.type, x: ticks("x"), y: ticks("y") }];
}))"""
# The least contrast of any text with what is behind it, as WCAG defines that.
LEAST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const shown = [...document.querySelectorAll("body *")].filter((each) => hasText(each) && each.checkVisibility());
  return Math.min(...shown.map((element) => {
    const style = getComputedStyle(element);
    const ratio = light(channels(element instanceof SVGElement ? style.fill : style.color)) / light(behind(element));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def browser_or_skip():
    """The body of a fixture, which yields a browser and then closes it."""
    if not Browser.executable():
        pytest.skip("needs Chromium")
    browser = Browser()
    yield browser
    browser.close()


class Browser:
    """It starts with its first page. From then until it is closed, this thread can run no other event loop."""

    def __init__(self):
        self._playwright = self._chromium = None
        self._problems = []

    @staticmethod
    def executable():
        return shutil.which("chromium") or shutil.which("chromium-browser")

    def start(self):
        if self._playwright is None:
            self._playwright = sync_playwright().start()
            no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND"
            self._chromium = self._playwright.chromium.launch(executable_path=self.executable(), args=[no_hosts])

    def open(self, path, width=1280, **options):
        self.start()
        page = self._chromium.new_page(viewport={"width": width, "height": 700}, offline=True, **options)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: self._problems.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self._problems.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and self._problems.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    def close_pages(self):
        """Returns what has gone wrong on them."""
        for context in self._chromium.contexts if self._chromium else []:
            context.close()
        problems, self._problems = self._problems, []
        return problems

    def close(self):
        if self._playwright:
            self._chromium.close()
            self._playwright.stop()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def traces(chart, kind="main"):
    return [trace for trace in chart["traces"] if trace["meta"] == kind]


def point_at(page, metric, step):
    """Moves the mouse over a chart, to where the step is drawn."""
    plot = page.locator(f'.chart[data-metric="{metric}"] .plot')
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = plot.bounding_box()
    x = plot.evaluate("(plot, step) => plot._fullLayout.xaxis._offset + plot._fullLayout.xaxis.l2p(step)", step)
    page.mouse.move(box["x"] + x, box["y"] + box["height"] / 2)


def tooltip_at(page, metric, step):
    """Returns the tooltip's heading, and its rows."""
    page.mouse.move(0, 0)
    page.wait_for_selector("#tooltip", state="hidden")
    point_at(page, metric, step)
    page.wait_for_selector("#tooltip")
    rows = page.evaluate(
        "[...document.querySelectorAll('#tooltip tr')].map((row) => [...row.cells].map((cell) => cell.textContent))"
    )
    return page.text_content("#tooltip strong"), rows


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
