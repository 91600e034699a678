"""Redraw docs/images from the code in docs/plots.md: `python docs/draw.py`."""

import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent
BLOCK = r"^```python\n(.*?)^```\n(?:\n!\[[^]]*\]\((\S+)\))?"  # With the picture that follows it.

scope = {}
for code, target in re.findall(BLOCK, (DOCS / "plots.md").read_text("utf-8"), re.S | re.M):
    exec(code, scope)
    if target:
        plt.savefig(full := io.BytesIO(), dpi=110)
        plt.close("all")
        # A palette keeps the file small.
        picture = Image.open(full).convert("RGB")
        picture.quantize(256, Image.Quantize.MEDIANCUT).save(DOCS / target, optimize=True)
