"""Writes train.csv and new.csv for the tutorial: docstrings from Python's own library, with their package as label."""

import ast
import csv
import random
import sysconfig
from pathlib import Path

rows = []
for package in ("asyncio", "email", "logging"):
    texts = set()
    for file in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        texts |= {ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    long_enough = sorted(text for text in texts if text and 100 < len(text) < 400)
    rows += [(text, package) for text in random.Random(0).sample(long_enough, 60)]
random.Random(0).shuffle(rows)

for name, part in (("train.csv", rows[30:]), ("new.csv", rows[:30])):
    with Path(name).open("x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *part])
    print(f"Wrote {len(part)} rows to {name}.")
