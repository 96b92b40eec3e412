"""MkDocs hooks that generate the reference, and bring in the pages and examples from outside docs/."""

import importlib
import io
import os
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from prefeat import cli

ROOT = Path(__file__).parents[2]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
PUBLIC_MODULES = ["prefeat", "prefeat.adapters.workloads", "prefeat.processing.video"]


def api_reference() -> str:
    modules = map(importlib.import_module, PUBLIC_MODULES)
    names = (
        f"{module.__name__}.{name}" for module in modules for name in sorted(module.__all__, key=str.lower)
    )
    return "".join(
        f"\n::: {name}\n    options: {{heading: {name}, toc_label: {name.split('.')[-1]}}}\n"
        for name in names
    )


def command_help(name: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="90"),
        redirect_stdout(io.StringIO()) as out,
        suppress(SystemExit),
    ):
        cli.main([name, "--help"])
    return out.getvalue()


def command_reference() -> str:
    return "".join(f"\n## prefeat {name}\n\n```text\n{command_help(name)}```\n" for name in cli.COMMANDS)


GENERATED = {"api.md": api_reference, "commands.md": command_reference}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in TOP_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / name)))
    for script in ROOT.glob("examples/*.py"):
        listing = f"# examples/{script.name}\n\n````python\n{script.read_text()}````\n"
        files.append(File.generated(config, f"examples/{script.stem}.md", content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written for the repository's layout. The site has all pages in one folder."""
    markdown = re.sub(r"\]\((docs/|\.\./)", "](", markdown).replace("](README.md", "](index.md")
    markdown = re.sub(r"\]\((examples/\w+)\.py\)", r"](\1.md)", markdown)
    generate = GENERATED.get(page.file.src_uri)
    return markdown + generate() if generate else markdown
