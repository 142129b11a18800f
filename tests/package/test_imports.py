"""The package's folders depend on each other in one direction."""

import re
from pathlib import Path

import tf_blocksparse as bs

# Each may import those before it.
ORDER = [
    "_internals",
    "layouts",
    "reference",
    "masks",
    "ops",
    "compat",
    "layers",
    "models",
    "training",
    "graph",
    "pruning",
]


def test_imports_run_one_way():
    root = Path(bs.__file__).parent
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(ORDER)
    for rank, folder in enumerate(ORDER):
        for path in (root / folder).rglob("*.py"):
            lines = re.findall(r"^ *(?:from|import) tf_blocksparse.*", path.read_text(), re.M)
            names = re.findall(r"\w+", re.sub(r"_internals\.\w+", "", " ".join(lines)))
            assert not set(names) & set(ORDER[rank + 1 :]), path
            assert folder != "graph" or "models" not in " ".join(lines), path
