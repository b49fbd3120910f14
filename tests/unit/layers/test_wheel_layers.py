"""From a wheel to a layer."""

import gzip
import hashlib
import io
import itertools
import os
import random
import re
import subprocess
import sys
import zipfile
import zlib
from contextlib import contextmanager

import pytest
import uv

from support.index import Index
from support.registries import serving
from support.wheels import DATA, EVERY_KIND, FILENAME, INFO, Entry, files_in_blob, files_in_folder, layer_of, make_wheel
from torchkiln.errors import ImageError
from torchkiln.layers import wheel
from torchkiln.oci import deflate

SITE = "opt/torchkiln/lib/python3.10/site-packages"
NAME_PARTS = ["a", "B", "é", "日本", " ", ",", '"', "'", "\\", "-", "..x", "%", "#", "*", "long" * 20, "\U0001f525"]


def fixed_blocks(*counts, filler):
    """A deflate stream by hand: for each count, a block of 10 + 9 × count bits. `filler` pads the last byte."""
    bits = "".join(f"{int(n == len(counts))}10{'111111111' * count}0000000" for n, count in enumerate(counts, 1))
    bits += filler * (-len(bits) % 8)
    return bytes(int(bits[start : start + 8][::-1], 2) for start in range(0, len(bits), 8))


@pytest.mark.parametrize("chunk", [1, 3, 1 << 20])
def test_streams_join_wherever_their_last_block_starts_and_ends(monkeypatch, chunk):
    monkeypatch.setattr(deflate, "CHUNK", chunk)
    blob, expected = io.BytesIO(), b""
    joined = deflate.Gzip(blob)
    for before, last, filler in itertools.product([None, *range(8)], range(8), "01"):
        stream = fixed_blocks(*([] if before is None else [before]), last, filler=filler)
        joined.splice(io.BytesIO(stream), len(stream), lambda _: None)
        joined.store(b"|")
        expected += zlib.decompress(stream, -15) + b"|"
    joined.close()
    reader = zlib.decompressobj(31)
    assert (reader.decompress(blob.getvalue()), reader.eof, reader.unused_data) == (expected, True, b"")


def random_entries(chance):
    entries = {}
    for number in range(chance.randint(1, 12)):
        folders = ["".join(chance.choices(NAME_PARTS, k=chance.randint(1, 3))) for _ in range(chance.randint(0, 3))]
        size = chance.choice([0, 1, 511, 512, 513, chance.randint(2, 5000), chance.randint(60_000, 200_000)])
        content = chance.randbytes(size) if chance.random() < 0.5 else bytes(chance.choices(b"ab\0", k=size // 4))
        method = chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, *[zipfile.ZIP_DEFLATED] * 4])
        level = chance.randint(0, 9) if method == zipfile.ZIP_DEFLATED else 1
        mode = chance.choice([0, 0o100644, 0o100755, 0o100600, 0o104777, 0o120777])
        entries["/".join([*folders, f"{number}{chance.choice(NAME_PARTS)}"])] = Entry(
            content, mode, method, level, zip64=chance.random() < 0.3
        )
    return entries


@pytest.mark.parametrize("seed", range(40))
def test_any_members_come_out_as_they_went_in(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(deflate, "CHUNK", chance.choice([1000, 4096, 1 << 20]))
    entries = random_entries(chance)
    layer, blob = layer_of(data := make_wheel(entries))
    tar = gzip.decompress(blob)
    assert (layer.digest, layer.size) == (f"sha256:{hashlib.sha256(blob).hexdigest()}", len(blob))
    assert (layer.diff_id, layer.unpacked) == (f"sha256:{hashlib.sha256(tar).hexdigest()}", len(tar))
    found = files_in_blob(blob)
    files = {path: file for path, file in found.items() if file[1] is not None and INFO not in path}
    assert files == {
        f"{SITE}/{name}": (0o755 if entry.mode & 0o111 else 0o644, entry.content) for name, entry in entries.items()
    }
    assert all(found[os.path.dirname(path)] == (0o755, None) for path in found if path != "opt")

    monkeypatch.setattr(deflate, "inflater", lambda: None)
    again, blob = layer_of(data)
    assert (again.diff_id, gzip.decompress(blob)) == (layer.diff_id, tar)


def test_a_deflated_member_is_not_compressed_again():
    content = bytes(random.Random(0).choices(b"abcdef", k=50_000))
    packed = zlib.compress(content, 1)[2:-4]
    assert packed[len(packed) // 4 :][:1000] in layer_of(make_wheel({"a": Entry(content, level=1)}))[1]


def test_the_bytes_of_a_layer_stay_the_same_in_every_release():
    """Or users upload and download each layer again. If that is meant, raise the cache's FORMAT too."""
    stream = {name: Entry(b"x = 1\n", level=0) for name in ("a/b.py", f"{'c' * 120}/é", f"{INFO}/METADATA")}
    stream[f"{INFO}/WHEEL"] = Entry(b"Wheel-Version: 1.0\n", level=0)
    layer, _ = layer_of(make_wheel(stream))
    assert layer.digest == "sha256:2e05ff684e89d641768f1d467fa134f71059ce0daa8134ef35ebc829892f25b6"


@pytest.fixture
def own_python(monkeypatch):
    """Make scripts start this Python, as those that uv and pip install here do, and return its version."""
    monkeypatch.setattr(wheel, "SHEBANG", f"#!{sys.executable}\n")
    return f"3.{sys.version_info.minor}"


@contextmanager
def index_with(data):
    index = Index()
    index.add_file("my-pkg", FILENAME, data)
    with serving(index.answer) as address:
        yield address


def installed_by_uv(folder, address, requirement="my-pkg"):
    command = [uv.find_uv_bin(), "pip", "install", "--no-config", "--no-cache", f"--python={sys.executable}"]
    command += [f"--prefix={folder}/opt/torchkiln", requirement]
    subprocess.run(command, env={"UV_DEFAULT_INDEX": f"http://{address}/simple"}, check=True, umask=0o022)
    (folder / "opt/torchkiln/.lock").unlink()
    return files_in_folder(folder)


@pytest.mark.parametrize("by_url", [False, True])
def test_the_files_are_those_that_uv_installs(tmp_path, own_python, by_url):
    with index_with(data := make_wheel(EVERY_KIND)) as address:
        url = f"http://ada:secret@{address}/simple/{FILENAME}#sha256={hashlib.sha256(data).hexdigest()}"
        expected = installed_by_uv(tmp_path, address, f"my-pkg @ {url}" if by_url else "my-pkg")
    assert files_in_blob(layer_of(data, own_python, url if by_url else None)[1]) == expected


def with_record(pattern, replacement):
    entries = {"a.py": b"one", f"{DATA}/scripts/b": b"#!python\n", f"{DATA}/data/c": b"c"}
    return make_wheel(entries, lambda text: re.sub(pattern, replacement, text, flags=re.MULTILINE))


ODD_WHEELS = {
    "another hash": make_wheel({"a": Entry(b"one", recorded=b"two")}),
    "another size": make_wheel({"a": Entry(b"one", method=zipfile.ZIP_STORED, recorded=b"three")}),
    "an edited script": make_wheel({f"{DATA}/scripts/a": Entry(b"#!python\none", recorded=b"#!python\ntwo")}),
    "edited metadata": with_record(r"METADATA,sha256=.", "METADATA,sha256=_"),
    "an unknown kind of hash": with_record("sha256=", "blake3="),
    "a hash with no kind": with_record("sha256=", ""),
    "no hashes": with_record(",.*$", ",,"),
    "unlisted files": with_record(r"^(a\.py|.*\.data/).*\n", ""),
    "an empty RECORD": with_record(r".*\n", ""),
    "a hash of RECORD itself": with_record("RECORD,,", "RECORD,sha256=abc,12"),
    "rows of missing files": with_record(r"\A", "gone.py,sha256=abc,1\nfolder/,,\n"),
    "a repeated row": with_record(r"\Z", "a.py,sha256=abc,1\n"),
    "an absolute path in RECORD": with_record("^a", "/a"),
    "a dot in RECORD": with_record("^a", "./a"),
    "a signature": make_wheel({f"{INFO}/RECORD.jws": b"{}"}, lambda text: re.sub(r".*jws.*\n", "", text)),
    "an INSTALLER of its own": make_wheel({f"{INFO}/INSTALLER": b"pip\n"}),
    "dots in paths": make_wheel({"a/../b": b"b", "./c": b"c", "d//e": b"e"}),
    "version 0.1": make_wheel({f"{INFO}/WHEEL": b"Wheel-Version: 0.1\nTag: py3-none-any\n"}),
    "version 1.9": make_wheel({f"{INFO}/WHEEL": b"Wheel-Version:  1.9 \r\nTag: py3-none-any\r\n"}),
    "hyphens in an entry point": make_wheel({f"{INFO}/entry_points.txt": b"[console_scripts]\nx=a-b.c : d [e, f]\n"}),
    "a script under a launcher": make_wheel(
        {f"{INFO}/entry_points.txt": b"[console_scripts]\nx = a:b\n", f"{DATA}/scripts/x": b"x"}
    ),
    "odd line ends in scripts": make_wheel({f"{DATA}/scripts/a": b"#!python\ra\nb", f"{DATA}/scripts/b": b"#!pythonw"}),
    "one path twice": make_wheel({f"{DATA}/purelib/a": b"data", "a": b"root"}),
    "empty folders in .data": make_wheel({f"{DATA}/{name}": b"" for name in ("", "data/a/", "headers/", "scripts/")}),
    "a folder that only ends in .data": make_wheel({"my_pkg.data/a": b"a", "other-1.0.data/data/b": b"b"}),
}


@pytest.mark.parametrize("name", ODD_WHEELS)
def test_an_odd_wheel_gives_the_files_that_uv_installs(tmp_path, own_python, name):
    with index_with(ODD_WHEELS[name]) as address:
        assert files_in_blob(layer_of(ODD_WHEELS[name], own_python)[1]) == installed_by_uv(tmp_path, address)


@pytest.mark.parametrize("folder", ["my_pkg-1.0.data", "MY.PKG-1.0.data", "My_Pkg-1.0+cpu.data", "My_Pkg-1.0.DATA"])
def test_a_data_folder_is_installed_however_it_is_spelled(folder):
    respelled = {name.replace(DATA, folder): entry for name, entry in EVERY_KIND.items()}
    assert files_in_blob(layer_of(make_wheel(respelled))[1]) == files_in_blob(layer_of(make_wheel(EVERY_KIND))[1])


def test_a_wheel_that_only_pip_accepts_gives_the_files_that_pip_installs(tmp_path, own_python):
    entries = {
        "my_pkg-1.0.data/scripts/folder/a": Entry(b"#!python\na", 0o100755),
        "my_pkg-1.0.data/purelib/b.py": Entry(b"b", method=zipfile.ZIP_BZIP2),
    }
    data = make_wheel(entries, lambda text: re.sub(r",\d+\r", ",unknown,more\r", text) + "alone\n")
    (tmp_path / FILENAME).write_bytes(data)
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--no-compile", FILENAME]
    subprocess.run([*command, "--prefix=root/opt/torchkiln"], cwd=tmp_path, check=True, umask=0o022)
    ours, pips = (
        {path: file for path, file in files.items() if INFO not in path}
        for files in (files_in_blob(layer_of(data, own_python)[1]), files_in_folder(tmp_path / "root"))
    )
    assert ours == pips


@pytest.mark.skipif(hasattr(zipfile, "ZIP_ZSTANDARD"), reason="This Python reads Zstandard.")
def test_a_wheel_in_zstandard_is_left_to_the_builder():
    data = bytearray(make_wheel({}))
    data[data.index(b"PK\1\2") + 10] = 93  # the compression method of the first member
    with pytest.raises(wheel.UnreadableWheel, match="Zstandard"):
        layer_of(bytes(data))


@pytest.mark.parametrize("rest", ["?sp=r&sig=Zq7", "?Zq7", "?a=b#egg=Zq7", "#a?Zq7"])
def test_the_query_of_a_wheels_url_is_not_installed(rest):
    url = f"https://files.invalid/{FILENAME}"
    assert layer_of(make_wheel({}), url=url + rest) == layer_of(make_wheel({}), url=url)


def test_gnu_gzip_and_tar_read_a_layer(tmp_path):
    blob = layer_of(make_wheel(EVERY_KIND))[1]
    tar = subprocess.run(["gzip", "-d"], input=blob, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-xp"], input=tar, cwd=tmp_path, check=True)
    assert files_in_folder(tmp_path) == files_in_blob(blob)


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ({"../up": b""}, "leaves its folder"),
        ({"a/../../up": b""}, "leaves its folder"),
        ({"/etc/passwd": b""}, "leaves its folder"),
        ({f"{DATA}/data/../../../etc/passwd": b""}, "leaves its folder"),
        ({f"{INFO}/entry_points.txt": b"[console_scripts]\n../python = a:b\n"}, "leaves its folder"),
        ({f"{INFO}/entry_points.txt": b"[console_scripts]\nbin/x = a:b\n"}, "not a plain name"),
        ({f"{INFO}/entry_points.txt": b"[console_scripts]\nx = a b\n"}, "entry_points.txt is not valid"),
        ({".wh.torch": b""}, "not a name that a layer can hold"),
        ({f"{DATA}/other/a": b""}, "no folder of .data"),
        ({"a": b"", "a/b": b""}, "both as a file and as a folder"),
        ({f"{DATA}/scripts/../../a": b""}, "leaves its folder"),
        ({"my_pkg-1.0.data/data/../../../a": b""}, "leaves its folder"),
        ({f"{INFO}/WHEEL": b"Wheel-Version: 2.0\n"}, "Wheel-Version"),
        ({"other-1.0.dist-info/METADATA": b""}, "one .dist-info"),
    ],
)
def test_a_wheel_that_breaks_the_rules_is_refused(entries, said):
    with pytest.raises(ImageError, match=re.escape(said)):
        layer_of(make_wheel(entries))


def test_metadata_that_was_edited_after_record_is_taken_as_pytorchs_own_wheels_need():
    edited = b"Metadata-Version: 2.1\nName: My.Pkg\nVersion: 1.0\n"
    _, blob = layer_of(make_wheel({f"{INFO}/METADATA": Entry(edited, recorded=edited + b"+cu102")}))
    assert edited in gzip.decompress(blob)


def test_a_damaged_wheel_is_refused_or_still_gives_its_files():
    content = bytes(random.Random(0).choices(b"abcdef", k=600))
    data, chance, refused = make_wheel({"a": content, "b": Entry(content, zip64=True)}), random.Random(0), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1 << chance.randrange(8)
        try:
            files = files_in_blob(layer_of(bytes(damaged))[1])
        except ImageError:
            refused += 1
        else:
            assert {files[f"{SITE}/{name}"][1] for name in "ab"} == {content}, position
    assert refused > len(data) // 2
    for length in range(0, len(data), 50):
        with pytest.raises(ImageError):
            layer_of(data[:length])


@pytest.mark.parametrize(
    "text",
    [
        "[console_scripts]\nx = a:b\ny = a:c\n[plugins]\np = a\np = b\n",
        "[console_scripts]\nx = a:b\nx = a:b\ny = a:c\n",
        "[console_scripts]\nx = a:b\n\n[console_scripts]\ny = a:c\n",
        "\n  [console_scripts]\r\n  x = a:b\r\n# note\r\n      y = a:c\r\n",
    ],
)
def test_entry_points_as_people_write_them(text):
    clean = make_wheel({f"{INFO}/entry_points.txt": b"[console_scripts]\nx = a:b\ny = a:c\n"})
    typed = make_wheel({f"{INFO}/entry_points.txt": text.encode()})
    expected, found = (files_in_blob(layer_of(each)[1]) for each in (clean, typed))
    assert [found[f"opt/torchkiln/bin/{name}"] for name in "xy"] == [
        expected[f"opt/torchkiln/bin/{name}"] for name in "xy"
    ]
