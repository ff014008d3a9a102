import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_jaxirl_commands_run(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "sweep.toml").write_text(text)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("jaxirl "):
            subprocess.run([sys.executable, "-m", *line.split("#")[0].split()], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_reference_is_current():
    assert build_api.PAGE.read_text() == build_api.render(), "run python docs/build_api.py"
