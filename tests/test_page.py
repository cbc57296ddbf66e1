"""index.html in a real browser, at the width of a desk and of a phone, and the axes of its figures."""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from browser import chromium
from helpers import command
from simulated import simulate, simulated_rows

from raybench.report import canvas, figures
from raybench.report.evidence import Evidence
from raybench.report.standing import chosen_model
from raybench.report.verdicts import verdicts
from raybench.report.writing import write_report
from raybench.results.index import FolderIndex, JournalIndex

PHONE = 390
LONG_NAME = "adamw_with_cosine_restarts_and_a_long_warmup"
SPEC = {
    "data": {"name": "samsum"},
    "model": {"family": "t5"},
    "optimizers": ["sgd", "adam"],
    "modes": ["default", "basic"],
    "strategies": ["random", "successive_halving"],
    "seeds": [1, 2, 3],
    "train": {"steps": 9},
    "search": {"budget": 4},
    "metrics": ["loss", "rouge1"],
}
UNFOLD = "all('details').forEach(each => each.open = true)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = simulate(tmp_path_factory.mktemp("results #1"), SPEC)
    (folder / "journal.jsonl").write_text((folder / "journal.jsonl").read_text().replace("adam", LONG_NAME))
    _, final = chosen_model(Evidence(FolderIndex.read(folder)), "samsum")
    (folder / "models/samsum").mkdir(parents=True)
    (folder / "models/samsum/origin.json").write_text(json.dumps({"final": final.key}))
    (folder / "models/samsum/spec.yaml").touch()
    assert command("report", folder).status == 0
    return folder / "report/index.html"


def linked_files(browser, selector):
    addresses = browser.evaluate(f"all('{selector}').map(link => link.href)")
    return [Path(unquote(urlparse(address).path)) for address in addresses]


def test_each_table_and_figure_links_to_its_files_and_the_page_to_the_model(browser, page):
    browser.open(page)
    assert set(linked_files(browser, "details .files a")) == set(page.parent.glob("*/*")) - {
        page.parent / "tables/all.tex"
    }
    verdict_table = "details:has(td.verdict.undecided):not(:has([id*=claims]))"
    assert [path.name for path in linked_files(browser, f"{verdict_table} a")][:2] == [
        "verdicts-samsum.csv",
        "verdicts-samsum.tex",
    ]
    model = page.parent.parent / "models/samsum"
    assert linked_files(browser, "main > p a") == [model, model / "spec.yaml"]
    assert "The best model is in models/samsum" in browser.evaluate("document.body.innerText")


def test_a_page_written_elsewhere_finds_the_model_and_says_if_it_is_another(browser, page, tmp_path):
    folder = shutil.copytree(page.parent.parent, tmp_path / "a #2?", ignore=shutil.ignore_patterns("report"))
    (folder / "models/samsum/origin.json").write_text('{"final": "another"}')
    write_report(Evidence(FolderIndex.read(folder)), tmp_path / "out/paper", figures=False)
    browser.open(tmp_path / "out/paper/index.html")
    assert linked_files(browser, "main > p a")[0] == folder / "models/samsum"
    assert "The best model" not in browser.evaluate("document.body.innerText")


# Follows each link of the navigation, and returns the title of each fold that it has brought into view, unfolded.
FOLLOW = """(async () => {
  const parts = all(':not(nav) > details, footer'), reached = [], failed = [];
  for (const link of all('nav a')) {
    link.click();
    await new Promise(requestAnimationFrame);
    const target = document.querySelector(':target'), top = target?.getBoundingClientRect().top;
    const bar = document.querySelector('.bar').getBoundingClientRect().bottom;
    if (target?.checkVisibility() && top >= bar && top < innerHeight) reached.push(target.closest('details, footer'));
    else failed.push(link.hash);
  }
  return [failed, parts.filter(part => !reached.includes(part)).map(part => part.textContent)];
})()"""


def test_the_navigation_reaches_every_part(browser, page, tmp_path):
    several = simulate(tmp_path, SPEC | {"data": [{"name": "a"}, {"name": "b"}], "strategies": ["random"]})
    write_report(Evidence(FolderIndex.read(several)), several / "report", figures=False)
    for path in (page, several / "report/index.html"):
        browser.open(path, PHONE)
        assert browser.evaluate("all('details:not([open])').length") > 3
        assert browser.evaluate(FOLLOW) == [[], []]


def test_modes_are_explained_where_they_first_stand(browser, page):
    browser.open(page)
    text = browser.evaluate("document.querySelector('main').innerText")
    for mode, meaning in {"default": "tunes nothing", "basic": "tunes only the learning rate"}.items():
        assert text[text.index(mode) :].startswith(f"{mode} {meaning}")


def test_on_a_phone_a_verdict_and_its_two_names_are_in_view_together(browser, page):
    browser.open(page, PHONE)
    rows = browser.evaluate("""all('[id^=table-verdicts] + div tr:has(.verdict)').map(row => [...row.cells].filter(
        cell => cell.checkVisibility() && cell.getBoundingClientRect().right <= innerWidth - 16
    ).map(cell => cell.innerText))""")
    comparisons = verdicts(Evidence(FolderIndex.read(page.parent.parent)))
    assert [row[:3] for row in rows] == [[*each.sides, each.verdict] for each in comparisons]
    browser.evaluate(UNFOLD)
    assert browser.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [PHONE, PHONE]


@pytest.mark.parametrize("width", [PHONE, 1200])
def test_the_figures_labels_can_be_read_and_none_is_cut(browser, page, width):
    browser.open(page, width)
    labels = browser.evaluate("""all('.panels text').map(text => {
        const own = text.getBoundingClientRect(), panel = text.ownerSVGElement.getBoundingClientRect();
        const pixels = parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a;
        const room = Math.min(own.left - panel.left, own.top - panel.top, panel.bottom - own.bottom,
                              Math.min(panel.right, innerWidth) - own.right);
        return [text.textContent, pixels, room];
    })""")
    assert {"validation ROUGE-1", "steps", "undecided"} <= {text for text, _, _ in labels}
    assert [label for label in labels if label[1] < 11 or label[2] < 0] == []


def test_the_margins_band_can_be_seen(browser, page):
    browser.open(page, PHONE)
    widths = browser.evaluate("""all('[id^=figure-differences] ~ .panels svg').map(
        panel => panel.querySelector('[style*=dddddd]').getBoundingClientRect().width)""")
    assert len(widths) == 3 and min(widths) >= 10


def contrast(first, second):
    """WCAG's ratio of two colours such as `rgb(1, 2, 3)`."""

    def luminance(colour):
        shares = np.array(re.findall(r"\d+", colour)[:3], float) / 255
        return np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]

    darker, lighter = sorted([luminance(first), luminance(second)])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize(("scheme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(23, 23, 23)")])
def test_both_themes_can_be_read(browser, page, scheme, paper):
    browser.open(page, scheme=scheme)
    found = browser.evaluate("""(() => {
        const behind = element => {
            const colour = getComputedStyle(element).backgroundColor;
            return colour.startsWith('rgba') ? behind(element.parentElement) : colour;
        };
        const of = (selector, property) => [...new Set(all(selector).map(
            each => `${getComputedStyle(each)[property]}|${behind(each)}`))].map(pair => pair.split('|'));
        return {words: [...of('p, a, td, th, li, dt, dd, summary', 'color'), ...of('svg text', 'fill')],
                lines: of('.panels [id*=line2d] > path[style*="stroke:"]', 'stroke'),
                panels: of('.panels [id*=axes_] > g:first-child path', 'fill')};
    })()""")
    assert found["panels"] == [[paper, paper]]
    assert min(contrast(*pair) for pair in found["words"]) >= 4.5
    assert len(found["lines"]) >= 4 and min(contrast(*pair) for pair in found["lines"]) >= (
        3 if scheme == "dark" else 2
    )


@pytest.mark.parametrize("leader_by_seed", [[0.05, 0.1, 0.15], [0.01, 0.02, 0.4]])
def test_no_axis_cuts_off_a_band(monkeypatch, leader_by_seed):
    def law(cell, params, share):
        return leader_by_seed[cell.seed - 1] if cell.optimizer == "adam" else cell.seed * 2

    monkeypatch.setattr(canvas, "render", lambda figure, *_: figure)
    evidence = Evidence(JournalIndex(simulated_rows(SPEC | {"modes": ["default"], "metrics": ["loss"]}, law)))
    _, validation = figures.curves(evidence, "samsum")
    [axes] = validation.axes
    bottom, top = axes.get_ylim()
    assert axes.get_yscale() != "linear"
    assert bottom <= max(0, np.mean(leader_by_seed) - np.std(leader_by_seed, ddof=1)) and top >= 6
