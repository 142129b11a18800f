import re
import textwrap

_FENCE = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def python_of(page):
    """The Python blocks of a Markdown page, as one script."""
    return "\n".join(textwrap.dedent(code) for _, code in _FENCE.findall(page.read_text()))
