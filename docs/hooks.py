"""What MkDocs needs to build the site from pages that also read well in the repository."""

import html
import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "notebooks/README.md",
    "notebooks/*.ipynb",
]


def on_files(files, config):
    """Bring in the pages that lie outside docs/."""
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """The site's root is both docs/ and the repository's, so links between them lose a step."""
    if page.file.generated_by:
        return re.sub(r"(\]\((?:\.\./)?)docs/", r"\1", markdown)
    return re.sub(r"\]\(\.\./(?=(\.\./)?(README|CONTRIBUTING|notebooks))", "](", markdown)


def on_page_content(content, **_):
    """Turn TeX into MathML, which browsers draw with no script."""

    def mathml(found):
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return re.sub(r'(?s)<(div|span) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', mathml, content)


class AsMarkdown(griffe.Extension):
    """Fence a docstring's examples, and keep the star of θ* from starting italics."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            prose, prompt, examples = obj.docstring.value.partition(">>> ")
            obj.docstring.value = re.sub(r"(?<=\b[fxθ])\*", r"\\*", prose)
            obj.docstring.value += f"```pycon\n{prompt}{examples}\n```" if prompt else ""
