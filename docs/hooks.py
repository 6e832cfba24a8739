"""These MkDocs hooks add the reference of the commands, and the files that the pages link to.

A page may link to a file elsewhere in the repository, as in `../examples/train.py`, which works on
a git host. In the built manual each such file gets a page under `repository/`. A link to a file
that does not exist is left as it is, and so fails the build.
"""

import os
import re
from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.cli import get_docs_for_click

from tenure.cli import app

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
COMMANDS = "<!-- commands -->"
LINK_TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
TYPE_OR_RANGE = re.compile(r" <[\w\[\] ]+>(?=`)| +\[x>=\d+\]|; x>=\d+|x>=\d+; ")
"""What Typer adds to a parameter's line, and `--help` leaves out."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds a page for each file outside `docs/` that the manual links to, directly or not."""
    unread = [DOCS / page.src_uri for page in files.documentation_pages()]
    while unread:
        source = unread.pop()
        for link in LINK_TARGET.findall(source.read_text()):
            target = (source.parent / link).resolve()
            if not target.is_file() or _uri(target) in files.src_uris:
                continue
            text = target.read_text()
            if target.suffix == ".md":
                unread.append(target)
                text = _relinked(text, target)
            else:
                text = f"# {target.relative_to(ROOT)}\n\n````{target.suffix[1:]}\n{text}````\n"
            files.append(File.generated(config, _uri(target), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points a page's links at the pages of `on_files`, and fills in the commands."""
    if page.file.generated_by:
        return markdown
    return _relinked(markdown, DOCS / page.file.src_uri).replace(COMMANDS, _commands())


def _uri(path: Path) -> str:
    """Returns where a file of the repository lies among the manual's sources."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"repository/{str(path.relative_to(ROOT)).removesuffix('.md').lstrip('.')}.md"


def _relinked(markdown: str, source: Path) -> str:
    def relink(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if not target.is_file():
            return link[0]
        return os.path.relpath(_uri(target), Path(_uri(source)).parent)

    return LINK_TARGET.sub(relink, markdown)


def _commands() -> str:
    """Returns Typer's Markdown for each command, under the groups that `tenure --help` has."""
    group = typer.main.get_command(app)
    sections: dict[str, list[str]] = {}
    for command in group.commands.values():
        context = typer.Context(command, help_option_names=[])
        text = get_docs_for_click(obj=command, ctx=context, indent=2, call_prefix="tenure")
        sections.setdefault(command.rich_help_panel, []).append(TYPE_OR_RANGE.sub("", text))
    return "".join(f"## {title}\n\n{''.join(texts)}" for title, texts in sections.items())
