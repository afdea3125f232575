"""Writes the folder manual/ for the tutorial: a text file for each topic of Python's language reference."""

from pathlib import Path
from pydoc_data.topics import topics

Path("manual").mkdir(exist_ok=True)
for name, text in topics.items():
    Path("manual", f"{name}.txt").write_text(text, encoding="utf-8")
print(f"Wrote {len(topics)} files to manual/.")
