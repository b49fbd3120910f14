"""Which apt package holds a library or a program that a wheel expects. The names are Debian's and Ubuntu's."""

import re

# The packages that are of no use without a program, with that program and its apt package.
PROGRAMS = {
    "ffmpeg-python": ("ffmpeg", "ffmpeg"),
    "openai-whisper": ("ffmpeg", "ffmpeg"),
    "whisperx": ("ffmpeg", "ffmpeg"),
    "pdf2image": ("pdftoppm", "poppler-utils"),
    "pytesseract": ("tesseract", "tesseract-ocr"),
}
_PACKAGES = {
    "libGL": "libgl1",
    "libEGL": "libegl1",
    "libGLU": "libglu1-mesa",
    "libGLX": "libglx0",
    "libOpenGL": "libopengl0",
    "libOSMesa": "libosmesa6",
    "libOpenCL": "ocl-icd-libopencl1",
    "libglib-2.0": "libglib2.0-0",
    "libgthread-2.0": "libglib2.0-0",
    "libgobject-2.0": "libglib2.0-0",
    "libgio-2.0": "libglib2.0-0",
    "libgfortran": "libgfortran5",
    "libgcc_s": "libgcc-s1",
    "libmpi": "libopenmpi-dev",
    "libopenblas": "libopenblas0",
    "libz": "zlib1g",
    "libbz2": "libbz2-1.0",
    "libcrypto": "libssl3",
    "libxcb": "libxcb1",
    "libusb-1.0": "libusb-1.0-0",
    "libcairo": "libcairo2",
    "libtk8.6": "libtk8.6",
    "libtcl8.6": "libtcl8.6",
    "libturbojpeg": "libturbojpeg0-dev",
    "libjpeg": "libjpeg-dev",
    **dict.fromkeys(["libavutil", "libavcodec", "libavformat", "libavdevice", "libavfilter", "libswscale"], "ffmpeg"),
}
# Packages that look for a library or a program themselves, and say so in their own words.
_OWN_WORDS = {
    "libsndfile|sndfile library": "libsndfile1",
    "PortAudio library": "libportaudio2",
    "libmagic": "libmagic1",
    "zbar shared library": "libzbar0",
    "no library called .cairo": "libcairo2",
    "MagickWand shared library": "libmagickwand-dev",
    "Bad git executable": "git",
    "load libtorchcodec": "ffmpeg",
}
_MISSING = re.compile(r"(?P<name>lib[\w.+-]*?)\.so(?:\.(?P<major>\d+))?[.\d]*: cannot open shared object")
_NOT_FROM_APT = re.compile(r"lib(torch|c10|caffe2|cu(?!rl|ps)|nv|nccl|npp|mkl)")


def install_line(error: str) -> str | None:
    """What to do, if the error is that of a missing system library."""
    package = _apt_package(error)
    if package is None:
        return None
    if package == "libgl1":  # OpenCV and Qt go on to miss GLib
        package += " libglib2.0-0"
    return apt_line(package)


def apt_line(packages: str) -> str:
    """Return the advice to install these apt packages."""
    names = ", ".join(f'"{name}"' for name in packages.split())
    return f"Run `apt-get install {packages}`, or for a row set apt = [{names}]."


def _apt_package(error: str) -> str | None:
    for words, package in _OWN_WORDS.items():
        if re.search(words, error):
            return package
    missing = _MISSING.search(error)
    if not missing or _NOT_FROM_APT.match(missing["name"]) or re.search(r"-[0-9a-f]{8}$", missing["name"]):
        return None  # a name that ends in a hash is a wheel's own copy
    if missing["name"] in _PACKAGES:
        return _PACKAGES[missing["name"]]
    name = missing["name"].lower().replace("_", "-")
    if missing["major"] is None:
        return f"{name}-dev"
    # Debian's policy names a library's package after its soname.
    return f"{name}-{missing['major']}" if name[-1].isdigit() else f"{name}{missing['major']}"
