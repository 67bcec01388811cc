import importlib
import operator
import pkgutil
import re

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return [code for name, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL) if name == language]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_shows(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": "manual"})
    assert capsys.readouterr().out == "".join(blocks(page, ""))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("column", "package"), [(0, "fpmix"), (1, "fpmix_torch")])
def test_the_reference_lists_exactly_the_public_names(column, package):
    front = importlib.import_module(package)
    modules = [
        m.name for m in pkgutil.iter_modules(front.__path__) if not m.name.startswith("_") and m.name != "config"
    ]
    public = set(front.__all__) - set(modules)
    public |= {f"{name}.{x}" for name in modules for x in importlib.import_module(f"{package}.{name}").__all__}
    rows = [line.split("|") for line in (ROOT / "docs" / "reference.md").read_text().splitlines() if line[:1] == "|"]
    assert {name for row in rows[2:] for name in re.findall(r"`([\w.]+)`", row[1 + column])} == public
    assert all(operator.attrgetter(name)(front).__doc__ for name in public)
