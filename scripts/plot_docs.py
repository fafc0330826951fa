"""Regenerate each figure in docs/ that follows an example, by running the page's examples."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```(?:\s*!\[[^]]*\]\((.*?)\))?", re.DOTALL)

for page in DOCS_DIRECTORY.glob("*.md"):
    examples, namespace = EXAMPLE_PATTERN.findall(page.read_text("utf-8")), {}
    if not any(image_path for _, image_path in examples):
        continue
    for code, image_path in examples:
        exec(code, namespace)
        if image_path:
            plt.savefig(DOCS_DIRECTORY / image_path, dpi=80)
