"""Declares the facts that the probe reports. A field whose name ends in `error` is None if nothing failed."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln.compat import major_minor
from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims
from torchkiln.target import NO_CUDA, Target


@dataclass(frozen=True)
class Import:
    module: str
    package: str
    error: str | None = None
    traceback: tuple[str, ...] = ()  # the files of packages in it, the innermost last


@dataclass(frozen=True)
class Torch:
    folder: str = ""
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None
    archs: tuple[str, ...] = ()
    cudnn: int | None = None
    imported: bool = False
    error: str | None = None  # of the import, or of the process once that was done
    trying: str = "torch"  # the last use of it that began
    cudnn_error: str | None = None
    numpy_error: str | None = None
    cpp_extension_error: str | None = None
    torchvision_error: str | None = None
    load_errors: dict[str, str | None] = field(default_factory=dict)  # by the path of each extension
    imports: tuple[Import, ...] = ()
    asks_for_user_name: str | None = None  # the file that fails when the user has no name


@dataclass(frozen=True)
class Library:
    """Describes a library that torch opens, at import or later."""

    name: str
    opener: str = "torch"
    path: str | None = None  # the file that the loader would take
    misnamed: str | None = None  # where there is none: the same library, shipped under another name
    version: str | None = None  # where that file's name tells
    damage: str | None = None
    executable_stack: bool = False
    readable: bool = True  # by the probe's user
    closed: str | None = None  # the file, or a folder above it, that other users cannot open
    package: str | None = None  # the wheel that brought a library of this name
    package_version: str | None = None
    from_conda: bool = False  # conda installed that package, and pip would bring another build
    package_path: str | None = None  # the wheel's copy, if it is still there
    is_another_copy: bool = False  # `path` differs from the wheel's copy in its bytes


@dataclass(frozen=True)
class DriverFile:
    """Describes a file in the image that has the name of one of the NVIDIA driver's libraries."""

    name: str  # under which the loader would find it
    path: str
    kind: Literal["stub", "compat", "driver"]
    source: Literal["LD_PRELOAD", "RPATH", "LD_LIBRARY_PATH", "RUNPATH", "ld.so.conf", "system"]
    before_host: bool  # the loader comes upon it before the host's driver


@dataclass(frozen=True)
class Extension:
    """Describes a shared library that is linked against torch."""

    package: str
    path: str
    archs: tuple[str, ...] = ()
    cuda_major: int | None = None
    says_cpu_only: bool = False


@dataclass(frozen=True)
class Compiled:
    """Describes a package from `source_packages`, with the torch and CUDA that it was compiled for."""

    name: str
    torch: str
    cuda: str
    kernels: bool = False  # its source has some
    extensions: tuple[str, ...] = ()  # their paths
    required_by: tuple[tuple[str, str], ...] = ()  # each other distribution that needs it, with that requirement


@dataclass(frozen=True)
class GpuLibrary:
    """Describes a package's library that needs CUDA's libraries, and does not link to torch."""

    package: str
    path: str
    lacks: tuple[str, ...] = ()  # those that are nowhere at hand


@dataclass(frozen=True)
class SymbolOwner:
    """Describes the library that should export a symbol that the loader called undefined."""

    symbol: str
    name: str
    path: str
    package: str | None = None
    was_replaced: bool = False  # it is not the file that its package installed


@dataclass(frozen=True)
class Session:
    """Describes a Jupyter kernel or a login shell, and the torch that its Python finds."""

    kind: Literal["kernel", "ssh", "terminal"]
    name: str = ""
    prefix: str = ""  # the environment of the Jupyter that starts the kernel
    has_torch: bool = False  # the one that the gate tests
    other_torch: str | None = None  # the folder of another
    error: str | None = None


@dataclass(frozen=True)
class Files:
    """Lists the problems that a walk over the image's files found."""

    damaged: dict[str, str] = field(default_factory=dict)  # what each file with the name of weights really is
    high_owners: dict[str, int] = field(default_factory=dict)  # ids that a rootless engine cannot map
    is_complete: bool = True


@dataclass(frozen=True)
class Pip:
    present: bool = True
    other_installers: tuple[str, ...] = ()
    is_debians: bool = False  # the Python is Debian's or Ubuntu's own
    in_venv: bool = False
    error: str | None = None
    externally_managed: bool = False
    wants_venv: bool = False
    dangling_settings: tuple[str, ...] = ()  # those that name a file or a server that only the build had


@dataclass(frozen=True)
class Clash:
    distributions: tuple[str, ...]  # as name==version
    path: str | None = None  # a file that they all claim; None where they claim one name


@dataclass(frozen=True)
class Certificates:
    trusts_any: bool = True
    dangling_variables: tuple[str, ...] = ()  # those that name a CA bundle that is not there


@dataclass(frozen=True)
class User:
    """Describes the user that the probe ran as, and the folders that this user cannot write."""

    name: str | None = None
    closed_caches: dict[str, str] = field(default_factory=dict)  # by the variable that moves each
    closed_tmp: str | None = None
    tmp_is_for_all: bool = True


@dataclass(frozen=True)
class Facts:
    python: str
    uid: int
    executable: str = "python"
    executable_closed: str | None = None  # as Library.closed
    machine: str | None = None  # as `uname -m` says
    glibc: str | None = None
    nvcc: str | None = None
    env: dict[str, str] = field(default_factory=dict)  # a few variables, as Python saw them after its start-up
    packages: dict[str, str] = field(default_factory=dict)
    listing: tuple[str, ...] = ()  # every package of every kind, as probe/listing.py writes them
    torch: Torch | None = None
    libraries: tuple[Library, ...] = ()
    driver_files: tuple[DriverFile, ...] = ()
    extensions: tuple[Extension, ...] = ()
    compiled: tuple[Compiled, ...] = ()
    pip: Pip = field(default_factory=Pip)
    compiler_error: str | None = None  # only where a compiler is promised
    c_compiler_error: str | None = None
    asked_for: tuple[str, ...] = ()  # the packages that the row names, or that were installed by name
    has_c_compiler: bool = False
    programs: tuple[str, ...] = ()  # those of advice.PROGRAMS that are on PATH
    modules: dict[str, str] = field(default_factory=dict)  # the package of each top-level module
    imports_alone: tuple[Import, ...] = ()  # without torch before them
    symbol_owners: tuple[SymbolOwner, ...] = ()
    gpu_libraries: tuple[GpuLibrary, ...] = ()
    editable_folders: dict[str, str] = field(default_factory=dict)  # by package
    lost_sources: dict[str, str] = field(default_factory=dict)  # those of them that are absent or empty
    files: Files = field(default_factory=Files)
    complaints: dict[str, str] = field(default_factory=dict)  # the command that printed each
    sessions: tuple[Session, ...] = ()
    requirements: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by package, without most extras
    dependencies: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of every package, for a row with a lock
    lost_libraries: dict[str, dict[str, str]] = field(default_factory=dict)  # by package, what became of each
    clashes: tuple[Clash, ...] = ()
    dead_scripts: dict[str, str] = field(default_factory=dict)  # why each cannot start
    command_error: str | None = None  # why the image's own command cannot
    module_errors: dict[str, str] = field(default_factory=dict)  # by standard module
    refused_variables: dict[str, str] = field(default_factory=dict)  # what torch says of each
    certificates: Certificates = field(default_factory=Certificates)
    user: User = field(default_factory=User)
    credential_files: dict[str, str] = field(default_factory=dict)  # the kind of credential in each


def runs_as_root(image: ImageConfig) -> bool:
    return image.user.partition(":")[0] in ("", "0", "root")


def is_in_volume(image: ImageConfig, path: str) -> bool:
    """Return whether the image declares a volume for this path, so that its users are to mount it."""
    return any(PurePosixPath(path).is_relative_to(volume) for volume in image.volumes)


@dataclass(frozen=True)
class Case:
    """Contains everything that a check may read: the probe's facts, the image's config and the row's claims."""

    facts: Facts
    torch: Torch
    image: ImageConfig
    claims: Claims

    @property
    def cuda(self) -> str:
        """Return the CUDA version that torch was built for, or "cpu"."""
        return major_minor(self.torch.cuda) if self.torch.cuda else NO_CUDA

    @property
    def target(self) -> Target:
        return Target.parse(self.cuda, self.claims.architecture)

    @property
    def other_accelerator(self) -> str | None:
        """Return the name of the accelerator that torch was built for, if that is ROCm or Intel's XPU."""
        local = (self.torch.version or "").partition("+")[2]
        if self.torch.hip or local.startswith("rocm"):
            return "ROCm"
        return "Intel's XPU" if self.torch.xpu or local.startswith("xpu") else None

    def requirements_of(self, package: str) -> list[Requirement]:
        declared = self.facts.requirements.get(package, ())
        return requirements_on_linux(declared, self.facts.python, architecture=self.claims.architecture)

    def version_of(self, package: str) -> Version | None:
        installed = self.facts.packages.get(canonicalize_name(package))
        try:
            return None if installed is None else Version(installed)
        except InvalidVersion:
            return Version("0")

    @property
    def is_for_gpus(self) -> bool:
        return self.target.has_cuda and self.claims.allows_cuda
