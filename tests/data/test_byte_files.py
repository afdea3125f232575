import bz2
import gzip
import io
import lzma
import tarfile

import pytest

from longformer_jax.data.readers.files import read_bytes
from tests.data.reading import CONTENTS, zipped


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    return buffer.getvalue()


GOOD = {
    "plain name.txt": CONTENTS,
    "a.gz": gzip.compress(CONTENTS),
    "two members.GZ": gzip.compress(CONTENTS[:99]) + gzip.compress(CONTENTS[99:]),
    "a.bz2": bz2.compress(CONTENTS),
    "a.xz": lzma.compress(CONTENTS),
    "a.zip": zipped({"a": CONTENTS}),
    "from a Mac.zip": zipped({"d/": b"", "d/.DS_Store": b"x", "d/a": CONTENTS, "__MACOSX/d/._a": b"x"}),
}
BAD = {
    "empty": (b"", "is empty"),
    "empty.gz": (gzip.compress(b""), "is empty"),
    "empty.zip": (zipped({}), "holds 0 files"),
    "cut.gz": (gzip.compress(CONTENTS)[:-20], "cannot be read"),
    "cut.zip": (zipped({"a": CONTENTS})[:-30], "cannot be read"),
    "cut.bz2": (bz2.compress(CONTENTS)[:-20], "cannot be read"),
    "cut.xz": (lzma.compress(CONTENTS)[:-20], "cannot be read"),
    "error page.zip": (b"<html>Not found</html>", "cannot be read"),
    "several.zip": (zipped({"a": b"1", "b": b"2"}), r"holds 2 files \(a, b\)"),
    "a.tar.gz": (tarred(), "is an archive"),
    "twice.gz.gz": (gzip.compress(gzip.compress(CONTENTS)), "is an archive"),
    "a.zst": (b"\x28\xb5\x2f\xfd....", "is an archive"),
}


@pytest.mark.parametrize("name", GOOD)
def test_gives_the_exact_bytes(name, tmp_path):
    (tmp_path / name).write_bytes(GOOD[name])
    assert read_bytes(tmp_path / name).tobytes() == CONTENTS


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_fault(name, tmp_path):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(ValueError, match=f"{name} .*{BAD[name][1]}"):
        read_bytes(tmp_path / name)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        read_bytes(tmp_path / "absent")
    with pytest.raises(ValueError, match="is a folder"):
        read_bytes(tmp_path)
