"""Chromium, kept off the network."""

import contextlib
import shutil

from support.command import need
from support.jobs import need_modules

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
QUIET += [
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

# The words that are cut off, lie on other words, or are hard to see against what is behind them.
FAULTS = """() => {
  const light = (colour) => {
    const linear = colour.match(/[\\d.]+/g).map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return /^rgb\\(/.test(colour) ? colour : behind(node.parentElement);
  };
  const faults = [], boxes = [], width = document.documentElement.clientWidth;
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode, node = text.parentElement, range = new Range();
    if (!text.data.trim() || !node.checkVisibility()) continue;
    const style = getComputedStyle(node), ratio = light(style.color) / light(behind(node));
    if (Math.max(ratio, 1 / ratio) < 4.5) faults.push(`faint: ${text.data}`);
    if (parseFloat(style.fontSize) < 9.5) faults.push(`small: ${text.data}`);
    if (node.closest(".scroll, pre")) continue;
    range.selectNode(text);
    for (const box of range.getClientRects()) {
      if (box.left < 0 || box.right > width + 1) faults.push(`outside: ${text.data}`);
      const meets = ([, other]) =>
        Math.min(box.right, other.right) - Math.max(box.left, other.left) > 1 &&
        Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top) > box.height / 3;
      faults.push(...boxes.filter(meets).map(([other]) => `${text.data} lies on ${other}`));
      boxes.push([text.data, box]);
    }
  }
  for (const value of document.querySelectorAll(".value"))
    if (value.scrollWidth > value.clientWidth) faults.push(`too wide: ${value.textContent}`);
  if (document.documentElement.scrollWidth > width) faults.push("it scrolls sideways");
  return faults;
}"""


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need(program, "chromium")
    need_modules("playwright")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as browser,
    ):
        yield browser


@contextlib.contextmanager
def opened(browser, url, **options):
    """Yields the page, which may fetch nothing else and log no error."""
    with browser.new_context(**options) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(url)
        yield page
        assert [request.url for request in requests if not request.is_navigation_request()] == []
        assert errors == []


def figures(page):
    labels, values = (page.locator(part).all_inner_texts() for part in (".figures dt", ".value"))
    return dict(zip(labels, values, strict=True))


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def rows(part):
    """A table's cells, by its first column."""
    cells = (row.locator("td").all_text_contents() for row in part.locator("tbody tr").all())
    return {first.strip(): rest for first, *rest in cells}
