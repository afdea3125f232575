"""Turns a file of the QMSum corpus into JSON Lines with a `document` and a `summary` for each whole meeting.

    python examples/qmsum.py Academic/train.jsonl train.jsonl

The corpus is by Zhong et al., NAACL 2021 (https://github.com/Yale-LILY/QMSum, MIT).
"""

import argparse
import gzip
import json
from pathlib import Path


def write_meetings(source: Path, output: Path) -> None:
    contents = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    with output.open("x", encoding="utf-8") as file:
        for meeting in map(json.loads, contents.splitlines()):
            turns = (f"{turn['speaker']}: {turn['content']}" for turn in meeting["meeting_transcripts"])
            print(
                json.dumps({"document": "\n".join(turns), "summary": meeting["general_query_list"][0]["answer"]}),
                file=file,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="one of the corpus's JSON Lines files, plain or .gz")
    parser.add_argument("output", type=Path, help="a new file")
    write_meetings(**vars(parser.parse_args()))
