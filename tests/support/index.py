"""A package index on loopback with tiny wheels, laid out as PyPI (`simple/`) and as PyTorch's own (`cu113/`)."""

import base64
import hashlib
import io
import re
import tarfile
import zipfile
from contextlib import contextmanager
from urllib.parse import quote, unquote

from support.registries import serving

LARGE = "x" * 20_000_000  # enough for a layer of its own
BACKEND = "import shutil\ndef build_wheel(folder, *_, **__):\n    shutil.copy({0!r}, folder)\n    return {0!r}\n"


def wheel(name, version, requires=(), files=None, tag="py3-none-any"):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{module}/__init__.py": f"__version__ = {version!r}\n",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **(files or {}),
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in contents.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-{tag}.whl", data.getvalue()


def sdist(name, **details):
    """Return the name and the bytes of an sdist that builds with nothing from an index."""
    filename, data = wheel(name, "1.0", **details)
    files = {
        "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: 1.0\n".encode(),
        "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": BACKEND.format(filename).encode(),
        filename: data,
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path, content in files.items():
            entry = tarfile.TarInfo(f"{name}-1.0/{path}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return f"{name}-1.0.tar.gz", packed.getvalue()


class Index:
    def __init__(self, login=None):
        self.login = login
        self.pages = {}
        self.files = {}
        self.requests = []
        self.url = None

    def add(self, name, version, *, folder="simple", with_hash=True, **details):
        self.add_file(name, *wheel(name, version, **details), folder=folder, with_hash=with_hash)

    def add_file(self, name, filename, data, *, folder="simple", with_hash=True):
        self.files[f"/{folder}/{filename}"] = data
        fragment = f"#sha256={hashlib.sha256(data).hexdigest()}" if with_hash else ""
        link = f'<a href="/{folder}/{quote(filename)}{fragment}">{filename}</a>'
        self.pages.setdefault(f"/{folder}/{name}/", []).append(link)

    def answer(self, handler):
        path = unquote(handler.path)
        self.requests.append(path)
        if (
            self.login
            and handler.headers.get("Authorization") != f"Basic {base64.b64encode(self.login.encode()).decode()}"
        ):
            handler.reply(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        elif path in self.pages:
            handler.reply(200, "\n".join(self.pages[path]).encode(), {"Content-Type": "text/html"})
        else:
            handler.reply(*((200, self.files[path]) if path in self.files else (404,)))


@contextmanager
def small_index(login=None, tls=None):
    """Stand-ins for torch 2.0.0 and 2.0.1 as PyPI has them, and for 1.12.0 as PyTorch's index has it."""
    index = Index(login)
    for name, version in [
        ("numpy", "1.26.4"),
        ("numpy", "2.1.0"),
        ("pip", "24.0"),
        ("setuptools", "59.5.0"),
        ("setuptools", "69.0"),
        ("wheel", "0.43"),
    ]:
        index.add(name, version)
    libraries = {"nvidia/__init__.py": "", "nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2": LARGE}
    index.add("nvidia-cuda-nvrtc-cu11", "11.7.99", files=libraries)
    index.add("nvidia-cudnn-cu11", "8.5.0", files={"nvidia/__init__.py": "", "nvidia/cudnn/lib/libcudnn.so.8": LARGE})
    for torch, vision in [("1.12.0", "0.13.0"), ("2.0.0", "0.15.1"), ("2.0.1", "0.15.2")]:
        requires = ["nvidia-cuda-nvrtc-cu11", "nvidia-cudnn-cu11"] if torch > "2" else []
        index.add("torch", torch, requires=requires, files={"torch/lib/libtorch.so": torch * 1000})
        index.add("torchvision", vision, requires=[f"torch=={torch}"])
    linux, windows = "cp310-cp310-linux_x86_64", "cp310-cp310-win_amd64"
    bundled = {f"torch/lib/{name}": "" for name in ("libnvrtc-1ea278b5.so.11.2", "libnvrtc-builtins.so")}
    bundled["torch/version.py"] = "cuda = '11.3'"
    for tag in (windows, linux):
        index.add("torch", "1.12.0+cu113", folder="cu113", with_hash=False, tag=tag, files=bundled)
    index.add("torchvision", "0.13.0+cu113", folder="cu113", requires=["torch==1.12.0"], tag=linux)
    index.add("numpy", "1.20.0", folder="cu113")  # that index has old copies of other packages too
    index.add("torch", "1.12.0+cpu", folder="cpu", tag=linux)
    with serving(index.answer, tls) as address:
        index.url = f"{'https' if tls else 'http'}://{address}"
        yield index


def only_index(url, environ):
    """The variables that make a run use this index, and none of the host's."""
    hosts = {name: "" for name in environ if re.match("(PIP|UV)_.*(INDEX|LINKS|CONSTRAINT)", name)}
    return {
        **hosts,
        "PIP_INDEX_URL": f"{url}/simple",
        "PIP_CONFIG_FILE": "/dev/null",
        "UV_NO_CONFIG": "1",
        "UV_NO_CACHE": "1",
    }
