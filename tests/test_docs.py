"""The code in the README and docs/ runs, and their links lead somewhere."""

import re

import pytest
from programs import ROOT, output_of, released

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "protocol").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PROGRAMS = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}")
    for page in PAGES
    for number, code in enumerate(CODE.findall(page.read_text("utf-8")), 1)
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_shown_runs_without_error(code, tmp_path):
    (tmp_path / "shown.py").write_text(code, "utf-8")
    output_of("shown.py", cwd=tmp_path)


def test_every_program_of_the_release_still_runs(tmp_path):
    """Those that are still in the docs or examples as they were are run by other tests."""
    old = released(tmp_path / "release", "README.md", "docs", "protocol", "examples")
    shown = [code for page in sorted(old.rglob("*.md")) for code in CODE.findall(page.read_text("utf-8"))]
    assert len(shown) > 10
    for code in set(shown) - {program.values[0] for program in PROGRAMS}:
        test_a_program_shown_runs_without_error(code, tmp_path)
    changed = [
        path.name
        for path in old.glob("examples/*")
        if path.read_bytes() != (ROOT / "examples" / path.name).read_bytes()
    ]
    assert changed == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor and target.exists() else []
        anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
        if not target.exists() or anchor not in anchors:
            broken.append(f"{path}#{anchor}")
    assert broken == []
