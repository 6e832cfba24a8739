"""What is installed under `tenure`, and what the package exports."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tenure

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("hook", ["build_wheel", "build_sdist", "build_editable"])
def test_a_checkout_whose_links_are_plain_files_does_not_build(tmp_path, hook):
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "tenure").mkdir()
    (tmp_path / "tenure" / "__init__.py").touch()
    links = [path for path in (ROOT / "tenure").iterdir() if path.is_symlink()]
    for link in links:  # This is what git writes with core.symlinks=false.
        (tmp_path / "tenure" / link.name).write_text(str(link.readlink()))

    build = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    result = subprocess.run(
        [sys.executable, "-c", build], cwd=tmp_path, capture_output=True, text=True
    )

    assert result.returncode != 0
    assert "git config core.symlinks true" in result.stderr
    assert links and all(f"tenure/{link.name}" in result.stderr for link in links)
    assert not list(tmp_path.glob("dist/*"))


def test_type_checkers_see_the_names_that_the_interpreter_exports():
    tree = ast.parse(Path(tenure.__file__).read_text())
    imported = {
        alias.asname: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert imported == tenure._MODULE_OF


def test_the_manual_shows_every_name_that_the_package_exports():
    page = (ROOT / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"(?m)^::: tenure\.(\w+)$", page)) == tenure.__all__
