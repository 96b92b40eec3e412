"""A Griffe extension. Docstrings hold their examples as bare code, which Markdown would set as prose."""

import griffe


class FencedExamples(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        for section in obj.docstring.parsed if obj.docstring else ():
            if isinstance(section, griffe.DocstringSectionAdmonition) and section.title == "Example":
                section.value.description = f"```python\n{section.value.description}\n```"
