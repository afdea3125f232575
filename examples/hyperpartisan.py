"""Turns the Hyperpartisan news corpus's XML into train.jsonl, validation.jsonl and test.jsonl.

    python examples/hyperpartisan.py articles-training-byarticle-20181122.xml \
        ground-truth-training-byarticle-20181122.xml hyperpartisan

The corpus is by Kiesel et al., SemEval 2019 Task 4 (https://doi.org/10.5281/zenodo.5776081, CC BY 4.0). The parts are
70%, 10% and 20% of it, and share no text. The Longformer authors' split is not used, because its parts overlap.
"""

import argparse
import gzip
import json
import random
from pathlib import Path
from xml.etree import ElementTree


def articles(path: Path) -> ElementTree.Element:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return ElementTree.parse(file).getroot()


def write_parts(texts: Path, labels: Path, output: Path) -> None:
    is_hyperpartisan = {article.get("id"): article.get("hyperpartisan") == "true" for article in articles(labels)}
    copies: dict[str, list[dict[str, str]]] = {}
    for article in articles(texts):
        body, name = " ".join(" ".join(article.itertext()).split()), article.attrib["id"]
        label = "hyperpartisan" if is_hyperpartisan[name] else "mainstream"
        copies.setdefault(body, []).append({"id": name, "text": f"{article.get('title')}\n{body}", "label": label})
    groups = list(copies.values())
    random.Random(0).shuffle(groups)
    tenth = len(groups) // 10
    parts = {"test": groups[: 2 * tenth], "validation": groups[2 * tenth : 3 * tenth], "train": groups[3 * tenth :]}
    output.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        lines = [json.dumps(row) + "\n" for group in part for row in group]
        (output / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{output / name}.jsonl: {len(lines)} articles")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, help="the articles' XML, plain or .gz")
    parser.add_argument("labels", type=Path, help="the ground truth's XML")
    parser.add_argument("output", type=Path, help="a folder")
    write_parts(**vars(parser.parse_args()))
