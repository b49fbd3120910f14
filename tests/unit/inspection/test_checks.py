"""Each case is a healthy image with one thing changed, and all the findings that this must give."""

import re
from dataclasses import replace

import pytest

from support.sandbox import ROOT
from torchkiln.gate import checks
from torchkiln.gate.checks import hardware, imports
from torchkiln.gate.checks.facts import Case, Facts, Torch
from torchkiln.gate.launcher import from_json
from torchkiln.matrix.check_names import CHECK_NAMES, UNWAIVABLE
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims

PATH = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64/"}
NVIDIAS = "cuda>=11.7 brand=tesla,driver>=450,driver<451 brand=tesla,driver>=470,driver<471"
UNDEFINED = "OSError: undefined symbol: _ZN3c104impl3fooEv"


def case(torch=(), env=(), claims=(), user="", config=(), **facts):
    held = {"version": "2.0.0+cu117", "cuda": "11.7", "archs": ["sm_70", "sm_80", "sm_86"], "imported": True}
    variables = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility", **dict(env)}
    image = ImageConfig(
        "id", "linux/amd64", user, env={name: each for name, each in variables.items() if each is not None}
    )
    image = replace(image, **dict(config))
    facts["user"] = facts.pop("as_user", {})
    seen = from_json(
        Facts, {"python": "3.10.13", "uid": 0, "glibc": "2.36", "env": facts.pop("seen_env", PATH), **facts}
    )
    claimed = Claims(**{"cuda": "11.7", "torch": "2.0.0", **dict(claims)})
    return Case(seen, from_json(Torch, {**held, **dict(torch)}), image, claimed)


def lib(name, **facts):
    return {"name": name, "path": f"/site/{name}", **facts}


def other_copy(name, own="12.4.127", **facts):
    return lib(name, is_another_copy=True, package="nvidia-x", package_version=own, package_path="/site/x", **facts)


def driver(kind, source, name="libcuda.so.1", before_host=True):
    file = {"name": name, "path": f"/x/{name}", "kind": kind, "source": source}
    return case(driver_files=[{**file, "before_host": before_host and source != "system"}])


def ext(*archs, package="ops", file="_C.so", **facts):
    return {"package": package, "path": f"/{package}/{file}", "archs": archs, **facts}


def loading(errors):
    load_errors = {f"/ops/{file}": error for file, error in errors.items()}
    return case({"load_errors": load_errors}, extensions=[ext(file=file) for file in errors])


def locked(dependencies, root="app", overrides=()):
    claims = {"locked": (root,), "overrides": overrides}
    return case(claims=claims, packages=dict.fromkeys(dependencies, "1.0"), dependencies=dependencies)


def importing(error, module="cv2", package="opencv-python", torch=(), **facts):
    return case({"imports": [{"module": module, "package": package, "error": error}], **dict(torch)}, **facts)


def with_triton(version, **facts):
    requires = ['triton (==2.0.0) ; platform_system == "Linux"', 'triton==1.0; platform_system == "Windows"']
    return case(requirements={"torch": requires}, packages={"triton": version} if version else {}, **facts)


def with_floor(floor, package="diffusers", asked_for=("diffusers",), torch=()):
    return case(torch, requirements={package: [f'torch{floor}; extra == "torch"']}, asked_for=asked_for)


def without_gcc(version, **facts):
    torch = {"version": version}
    return case(torch, claims={"torch": None}, packages={"triton": "3.8"}, c_compiler_error="there is no gcc", **facts)


def alone(error):
    module = {"module": "lightgbm", "package": "lightgbm"}
    return case({"imports": [module]}, imports_alone=[{**module, "error": error}])


def with_gpu_code(*lacks, package="onnxruntime-gpu", version="1.19.2"):
    libraries = [{"package": package, "path": "/x.so", "lacks": each} for each in lacks]
    return case(gpu_libraries=libraries, packages={package: version})


def in_package(error, *modules, **facts):
    """Return an image in which `import app` fails, in the last of these modules."""
    traceback = [f"/usr/lib/site-packages/{module}/__init__.py" for module in modules]
    owners = {name: name.replace("_", "-") for name in ("app", "transformers", "diffusers", "huggingface_hub")}
    failed = {"module": "app", "package": "app", "error": error, "traceback": traceback}
    return case({"imports": [failed]}, modules=owners, packages=dict.fromkeys(owners.values(), "4.53"), **facts)


def without_symbol(**owner):
    library = {"symbol": "ncclRecv", "name": "libnccl.so.2", "path": "/x/libnccl.so.2", **owner}
    torch = {"imported": False, "error": "ImportError: /site/libtorch_cuda.so: undefined symbol: ncclRecv"}
    requirements = {"torch": ["nvidia-nccl-cu11==2.14.3"]}
    return case(torch, symbol_owners=[library], requirements=requirements, packages={"nvidia-nccl-cu11": "2.7"})


NO_TORCH_KERNEL = {"kind": "kernel", "name": "python3"}
NO_TRITON = ("ModuleNotFoundError: No module named 'setuptools'", "triton", "triton")
NO_LZMA = "ModuleNotFoundError: No module named '_lzma'"
NO_DRIVER = "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"
NO_HOME = {"closed_caches": {"TORCH_HOME": "/home/app/.cache/torch"}}
CPU_BUILD = {"version": "2.0.0+cpu", "cuda": None, "archs": []}
BARE = {"NVIDIA_VISIBLE_DEVICES": None, "NVIDIA_DRIVER_CAPABILITIES": None}

HEALTHY = {
    "as built": case(),
    "nothing claimed": case(claims={"cuda": None, "torch": None}),
    "built from its tag": case({"version": "2.0.0a0+gitc263bd4"}),
    "repackaged": case({"version": "2.0.0.post200"}),
    "python's patch": case(claims={"python": "3.10.13"}),
    "cpu row": case(CPU_BUILD, BARE, {"cuda": "cpu"}, seen_env={"CUDA_VISIBLE_DEVICES": ""}),
    "cpu build, unclaimed": case(CPU_BUILD, BARE, {"cuda": None}, extensions=[ext(package="torchvision")]),
    "uv instead of pip": case(pip={"present": False, "other_installers": ["uv"]}),
    "a newer cuBLAS first": case(libraries=[other_copy("libcublas.so.12", version="12.6.1.4")]),
    "other wheels of NVIDIA's": case(
        packages={"nvidia-ml-py": "13.5", "nvidia-cudnn-cu11": "8.5", "nvidia-cufft": "14"}
    ),
    "a stack that glibc allows": case(libraries=[lib("libtorch_cpu.so", executable_stack=True)]),
    "an extension for the CPU alone": case(extensions=[ext()]),
    "an extension for fewer GPUs": case(extensions=[ext("sm_80")], claims={"target_gpus": ("L4",)}),
    "extensions for different GPUs": case(extensions=[ext("sm_70"), ext("sm_80", package="flash")]),
    "an optional library": loading({"_C.so": None, "video.so": "OSError: libavcodec.so.58: cannot open"}),
    "a library for each torch": loading({"addon_torch20-cuda.so": None, "addon_torch24-cpu.so": UNDEFINED}),
    "an extension that needs the driver": loading({"_C.so": "OSError: libcuda.so.1: cannot open shared object"}),
    "torio without FFmpeg": loading(
        {f"libtorio_ffmpeg{n}.so": f"OSError: libavutil.so.{52 + n}: cannot open shared object" for n in (4, 5, 6)}
    ),
    "a plug-in for MPI": loading({"comm.so": "OSError: libmpi.so.40: cannot open shared object file"}),
    "a decoder that needs the driver": loading({"_C.so": "OSError: libnvcuvid.so.1: cannot open shared object"}),
    "a call into the driver": loading({"fused.so": "OSError: /ops/fused.so: undefined symbol: cuGetErrorString"}),
    "all capabilities": case(env={"NVIDIA_DRIVER_CAPABILITIES": "all"}),
    "NVIDIA's base": case(
        env={"CUDA_VERSION": "11.7.1", "NVIDIA_REQUIRE_CUDA": NVIDIAS}, claims={"oldest_driver": "470"}
    ),
    "a floor that is off": case(env={"NVIDIA_REQUIRE_CUDA": "cuda>=13.0", "NVIDIA_DISABLE_REQUIRE": "true"}),
    "a stub behind the host's driver": driver("stub", "LD_LIBRARY_PATH", before_host=False),
    "an import that needs the driver": importing(NO_DRIVER),
    "an import that needs the network": importing("URLError: Temporary failure in name resolution"),
    "a repackaged Triton": with_triton("2.0.0.post1"),
    "a floor that is met by a build from source": with_floor(">=2.0.0", torch={"version": "2.0.0a0+gitc263bd4"}),
    "dependencies in a circle": locked({"app": ["lib"], "lib": ["app"]}),
    "the needs of an unused extra, or of Windows": locked({"app": ["a; extra == 'web'", "b; os_name == 'nt'"]}),
    "a dependency that is left out": locked({"app": ["lost"]}, overrides=('lost ; sys_platform == "never"',)),
    "an extra that an override drops": locked({"app": ["lib[x]"], "lib": ["a; extra == 'x'"]}, overrides=("lib",)),
    "what was installed without its dependencies, outside the lock": locked({"app": [], "other": ["lost"]}),
    "a ceiling": with_floor(">=1.9,<2"),
    "the floor of a package that nobody asked for": with_floor(">=2.4", asked_for=()),
    "torchaudio without FFmpeg": case(lost_libraries={"torchaudio": {"/lib/libtorchaudio_ffmpeg.so": "gone"}}),
    "a cache that is closed to a cluster's stand-in": case(user="app", uid=65532, as_user=NO_HOME),
    "no compiler, and none promised": case(c_compiler_error="there is no gcc", packages={"triton": "2.0.0"}),
    "a library for each CUDA": with_gpu_code(["libcudart.so.12"], []),
    "an extension that is imported before torch": alone("ImportError: libc10.so: cannot open shared object file"),
    "source that users mount": case(lost_sources={"app": "/src/app"}, config={"volumes": ("/src",)}),
    "a command that comes with the driver": case(command_error="nvidia-smi is not there"),
    "whisper with FFmpeg": case(asked_for=["openai-whisper"], programs=["ffmpeg"]),
    "a profile that looks for the GPU": case(complaints={"bash: nvidia-smi: command not found": "bash -ic :"}),
    "a second kernel that has torch": case(sessions=[NO_TORCH_KERNEL, {"kind": "kernel", "has_torch": True}]),
    "Triton's operators turned off": without_gcc("2.14.1", seen_env={**PATH, "TORCH_DISABLE_NATIVE_JIT": "1"}),
    "no compiler before Triton's operators": without_gcc("2.12.1"),
    "no compiler where torch falls back to its own kernels": without_gcc("2.15.0"),
    "a driver's branch": case(claims={"oldest_driver": "450"}),
}

ERRORS = [
    (
        "source-version",
        case(
            packages={"ops": "1.0"},
            compiled=[{"name": "ops", "torch": "2.0.0", "cuda": "11.7", "required_by": [["user", "ops>=2"]]}],
        ),
    ),
    ("entrypoint-broken", case(command_error="python is not there")),
    ("gpu-package-broken", with_gpu_code(["libcublas.so.12"], ["libnvinfer.so.10"])),
    ("editable-source-missing", importing("No module named 'app'", "app", "app", lost_sources={"app": "/src"})),
    ("kernel-lacks-torch", case(sessions=[NO_TORCH_KERNEL], config={"cmd": ("start-notebook.py",)})),
    ("import-broken", importing(*NO_TRITON, has_c_compiler=True)),
    ("torch-version", case({"version": "2.0.1+cu117"})),
    ("torch-version", case({"version": "2.0.0.dev20230101+cu117"})),
    ("cuda-build", case({"cuda": "11.8"})),
    ("cuda-build", case(CPU_BUILD, BARE)),
    ("cuda-build", case(claims={"cuda": "cpu"})),
    *[
        ("cuda-build", case({**CPU_BUILD, **build}, BARE, {"cuda": claimed}))
        for build in ({"hip": "5.4"}, {"version": "2.0.0+rocm5.4"}, {"version": "2.0.0+xpu"})
        for claimed in (None, "cpu", "11.7")
    ],
    ("import-broken", importing("ImportError: libGL.so.1: cannot open shared object file")),
    ("import-broken", importing("it died of SIGSEGV")),
    ("import-broken", importing(NO_DRIVER, torch=CPU_BUILD, claims={"cuda": "cpu"})),
    ("import-broken", case({"torchvision_error": "ModuleNotFoundError: No module named 'PIL'"})),
    ("python-module-missing", case({"torchvision_error": NO_LZMA}, module_errors={"lzma": NO_LZMA})),
    ("python-module-missing", case(module_errors={"ssl": "ImportError: libssl.so.3: cannot open shared object"})),
    ("torch-too-old", with_floor(">=2.1", "transformers", asked_for=())),
    ("torch-too-old", with_floor(">=2.1")),
    ("dependency-missing", locked({"app": ["lib"], "lib": ["Lost_One>=1"]})),
    ("dependency-missing", locked({"app": ["lib[fast]"], "lib": ["lost; extra == 'fast'"]})),
    ("dependency-missing", locked({"app": ["lost; extra == 'web'"]}, "app[web]")),
    ("dependency-missing", locked({"app": ["lost; python_full_version < '3.10.14'"]})),
    ("dependency-missing", locked({"app": ["lib"], "lib": ["lost; extra == 'x'"]}, overrides=("lib[x]",))),
    ("triton-mismatch", with_triton("3.0.0")),
    ("triton-mismatch", with_triton(None, claims={"compiler": True})),
    ("package-damaged", case({"torchvision_error": "torchvision"}, lost_libraries={"torchvision": {"_C.so": "gone"}})),
    ("script-broken", case(dead_scripts={"/bin/pip": "names '/build/python', which is not there"})),
    ("variable-refused", case(refused_variables={"PYTORCH_CUDA_ALLOC_CONF": "Unrecognized option"})),
    ("compiler-missing", without_gcc("2.13.0")),
    ("compiler-missing", without_gcc("2.14.1")),
    ("no-compute-capability", case(env={"NVIDIA_DRIVER_CAPABILITIES": "utility"})),
    ("python-version", case(claims={"python": "3.1"})),
    ("python-version", case(claims={"python": "3.10.15"})),
    ("torch-import", case({"imported": False, "error": "it hung"})),
    ("probe-failed", case({"error": "it hung"})),
    ("numpy-mismatch", case({"numpy_error": "Numpy is not available", "torchvision_error": "numpy.core failed"})),
    ("compiler-missing", case(compiler_error="there is no g++")),
    ("torchvision-mismatch", case({"torchvision_error": "operator torchvision::nms does not exist"})),
    ("extension-broken", loading({"ops.so": "it died of SIGSEGV"})),
    ("extension-broken", loading({"io.so": None, "kernels.so": UNDEFINED})),
    ("extension-broken", loading({"ops.so": "OSError: libcudart.so.12: cannot open shared object file"})),
    ("extension-broken", loading({"_C.so": "OSError: libopencv_core.so.4: cannot open shared object file"})),
    ("extension-broken", loading({"av4.so": "OSError: libavutil.so.56: cannot open", "av6.so": UNDEFINED})),
    ("cuda-library-missing", case(libraries=[lib("libnvrtc-builtins.so.11.1", path=None)])),
    ("extension-without-cuda", case(extensions=[ext(says_cpu_only=True)])),
    ("extension-without-cuda", case(extensions=[ext(package="torchvision")])),
    ("extension-for-other-gpus", case(extensions=[ext("sm_90", "compute_90")])),
    ("cuda-library-missing", case({"cudnn_error": "it died"}, libraries=[lib("libcudnn_graph.so.9", path=None)])),
    ("cuda-library-missing", case(libraries=[lib("libnvrtc.so.11.2", path=None, opener="libcaffe2_nvrtc.so")])),
    ("cuda-library-damaged", case(libraries=[lib("libcusolver.so.11", damage="cut short")])),
    ("cuda-library-unreadable", case(user="app", libraries=[lib("libcudnn.so.8", closed="/root", readable=False)])),
    ("cuda-library-shadowed", case(libraries=[lib("libcudnn.so.8"), other_copy("libcudnn_ops_infer.so.8")])),
    ("cuda-library-shadowed", case(libraries=[other_copy("libnvJitLink.so.12", version="12.1.105")])),
    ("cuda-library-shadowed", case(libraries=[other_copy("libcublas.so.12", damage="empty")])),
    ("cuda-library-shadowed", case({"cudnn_error": "RuntimeError: cuDNN version incompatibility"})),
    ("executable-stack", case(glibc="2.41", libraries=[lib("libtorch_cpu.so", executable_stack=True)])),
    ("executable-stack", loading({"_C.so": "OSError: /ops/_C.so: cannot enable executable stack as shared object"})),
    *[("devices-hidden", case(env={"CUDA_VISIBLE_DEVICES": value})) for value in ("", "-1", "1", "all", "none")],
    ("devices-hidden", case(seen_env={**PATH, "CUDA_VISIBLE_DEVICES": ""})),
    *[("stub-driver-on-path", driver("stub", source)) for source in ("LD_PRELOAD", "ld.so.conf", "system")],
    ("compat-driver-first", driver("compat", "LD_LIBRARY_PATH")),
    ("driver-baked-in", driver("driver", "LD_LIBRARY_PATH")),
    ("target-gpu", case(claims={"target_gpus": ("L4", "H100")}, extensions=[ext("sm_80")])),
    ("extension-for-other-gpus", case(claims={"target_gpus": ("V100",)}, extensions=[ext("sm_80")])),
    ("target-gpu", case(CPU_BUILD, claims={"cuda": None, "target_gpus": ("T4",)})),
    ("oldest-driver", case(claims={"oldest_driver": "450.51"})),
    ("oldest-driver", case(env={"NVIDIA_REQUIRE_CUDA": NVIDIAS}, claims={"oldest_driver": "460"})),
    ("oldest-driver", case({"archs": ["compute_80"]}, claims={"oldest_driver": "470", "target_gpus": ("A100",)})),
]

WARNINGS = [
    ("python-module-missing", case(module_errors={"sqlite3": "ModuleNotFoundError: No module named '_sqlite3'"})),
    ("triton-mismatch", with_triton("2.0.1")),
    ("triton-mismatch", with_triton(None)),
    ("packages-clash", case(clashes=[{"distributions": ["numpy==1.24", "numpy==1.26"]}])),
    ("import-broken", importing(*NO_TRITON)),
    ("import-needs-torch", alone("OSError: libgomp.so.1: cannot open shared object file")),
    ("compiler-missing", case(c_compiler_error="no Python.h", has_c_compiler=True, packages={"triton": "2.0.0"})),
    ("program-missing", case(asked_for=["openai-whisper"])),
    ("weights-damaged", case(files={"damaged": {"/app/model.pt": "a Git LFS pointer"}})),
    ("owner-id-too-high", case(files={"high_owners": {"/app": 718322462}})),
    ("environment-broken", case(complaints={"ERROR: ld.so: object 'x.so' cannot be preloaded": "sh -c :"})),
    ("kernel-lacks-torch", case(sessions=[{**NO_TORCH_KERNEL, "other_torch": "/opt/conda/torch"}])),
    ("login-lacks-torch", case(sessions=[{"kind": "ssh"}])),
    ("cache-not-writable", case(user="app:app", uid=1000, as_user={"name": "app", **NO_HOME})),
    ("tmp-not-writable", case(as_user={"tmp_is_for_all": False})),
    ("tmp-not-writable", case(user="1000", uid=1000, as_user={"closed_tmp": "/scratch"})),
    ("no-ca-certificates", case(certificates={"trusts_any": False})),
    ("no-ca-certificates", case(certificates={"dangling_variables": ["REQUESTS_CA_BUNDLE"]})),
    ("variable-refused", case(refused_variables={"TORCH_CUDA_ARCH_LIST": "Unknown CUDA arch (10.0)"})),
    ("numpy-missing", case({"numpy_error": "ModuleNotFoundError: No module named 'numpy'"})),
    ("cpp-extension-broken", case({"cpp_extension_error": "ImportError"})),
    ("nvrtc-name-missing", case(libraries=[lib("libnvrtc-builtins.so.11.1", path=None, misnamed="/site/b.so")])),
    ("unnamed-user", case({"asks_for_user_name": "codecache.py"})),
    *[("pip-install-broken", case(pip={fact: True})) for fact in ("externally_managed", "wants_venv")],
    ("pip-install-broken", case(pip={"present": False})),
    ("pip-install-broken", case(pip={"error": "a mistake in pip.conf"})),
    ("pip-install-broken", case(pip={"dangling_settings": ["cert = /run/secrets/ca"]})),
    ("nvrtc-name-missing", case(libraries=[lib("libnvrtc.so", path=None, opener="libcudnn_cnn_infer.so.8")])),
    ("cuda-library-unreadable", case(libraries=[lib("libcudnn.so.8", closed="/root", readable=False)])),
    ("cuda-library-shadowed", case(libraries=[other_copy("libcublas.so.12", version="12.1.3.1")])),
    ("cuda-library-shadowed", case(libraries=[other_copy("libcudnn.so.9"), other_copy("libcudnn_ops.so.9")])),
    ("two-cuda-majors", case(packages={"nvidia-cuda-runtime-cu12": "12.1.105"})),
    ("two-cuda-majors", case(packages={"nvidia-cuda-runtime": "13.0.96"})),
    ("two-cuda-majors", case(extensions=[ext(cuda_major=12)])),
    ("cuda-library-unreadable", case(executable_closed="/root")),
    ("devices-hidden", case(env={"CUDA_VISIBLE_DEVICES": "0"})),
    *[("devices-not-requested", case(env={"NVIDIA_VISIBLE_DEVICES": value})) for value in (None, "", "void")],
    *[("no-compute-capability", case(env={"NVIDIA_DRIVER_CAPABILITIES": value})) for value in (None, "")],
    ("no-kubernetes-driver-path", case(seen_env={"LD_LIBRARY_PATH": "/usr/local/nvidia/lib"})),
    *[
        ("driver-floor-too-high", case(env={"NVIDIA_REQUIRE_CUDA": value}))
        for value in ("cuda>=11.8", "cuda>=12", "cuda>=19.0", "driver>=535", "cuda>=12.4 brand=tesla,driver>=470")
    ],
    ("driver-floor-too-high", case(env={**BARE, "CUDA_VERSION": "11.7.1"})),
    ("stub-driver-on-path", driver("stub", "LD_LIBRARY_PATH", "libcuda.so")),
    ("compat-driver-first", driver("compat", "ld.so.conf")),
    ("driver-baked-in", driver("driver", "system", "libnvidia-ml.so.535.54")),
]


def findings(image):
    return [(finding.check, finding.level) for finding in checks.judge(image)]


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    assert findings(HEALTHY[name]) == []


@pytest.mark.parametrize(("check", "image"), ERRORS)
def test_error(check, image):
    assert findings(image) == [(check, "error")]


@pytest.mark.parametrize(("check", "image"), WARNINGS)
def test_warning(check, image):
    assert findings(image) == [(check, "warning")]


@pytest.mark.parametrize(("from_conda", "command"), [(False, "`pip install"), (True, "`conda install")])
def test_a_lost_library_is_reinstalled_by_what_installed_it(from_conda, command):
    lost = lib("libc10_cuda.so", path=None, package="torch", package_version="2.0.0", from_conda=from_conda)
    (finding,) = checks.judge(case(libraries=[lost]))
    assert command in finding.fix


@pytest.mark.parametrize(
    ("image", "advice"),
    [
        (importing("ImportError: libGL.so.1: cannot open shared object"), 'apt = ["libgl1", "libglib2.0-0"]'),
        (importing("OSError: libgomp.so.1: cannot open shared object"), "apt-get install libgomp1`"),
        (importing("OSError: libX11.so.6: cannot open shared object"), "apt-get install libx11-6`"),
        (importing("ModuleNotFoundError: No module named 'pkg_resources'"), '"setuptools<70"'),
        (
            importing(
                "AttributeError: module 'torch' has no attribute 'compiler'",
                "transformers.modeling_utils",
                "transformers",
            ),
            '"transformers<4.50"',
        ),
        (with_floor(">=2.1", "transformers"), 'pip install "transformers[torch]<4.50" torch==2.0.0'),
        (importing("OSError: sndfile library not found"), "apt-get install libsndfile1`"),
        (importing("ImportError: libcudart.so.12: cannot open shared object"), "works with torch 2.0.0"),
        (importing("RuntimeError: different CUDA versions", "torchaudio", "torchaudio"), "torchaudio==2.0.1"),
        (
            importing("ImportError", requirements={"opencv-python": ["numpy>=2"]}, packages={"numpy": "1.26.4"}),
            "requires numpy>=2 (the image has 1.26.4)",
        ),
        (case({"torchvision_error": NO_LZMA}, module_errors={"lzma": NO_LZMA}), "liblzma-dev"),
        (with_gpu_code(["libcublas.so.12"]), 'pip install "onnxruntime-gpu>=1.7,<1.19"'),
        (with_gpu_code(["libcublas.so.12"], package="cupy-cuda12x"), 'cupy-cuda12x && pip install "cupy-cuda11x"'),
        (in_package("AttributeError: no compiler", "app", "transformers", "torch"), '"transformers<4.50"'),
        (
            in_package("ImportError: cannot import name 'cached_download' from 'huggingface_hub'", "app", "diffusers"),
            "diffusers 4.53 was written for another release of huggingface-hub",
        ),
        (in_package("NameError: x", editable_folders={"app": "/src"}), "its source in /src"),
        (without_symbol(package="nvidia-nccl-cu11"), 'pip install "nvidia-nccl-cu11==2.14.3"'),
        (without_symbol(package="nvidia-nccl-cu11", was_replaced=True), "--force-reinstall --no-deps nvidia-nccl-cu11"),
        (without_symbol(), "/x/libnccl.so.2 is too old"),
        (case(pip={"present": False}), "ensurepip"),
        (case(pip={"present": False, "is_debians": True}), "apt-get install python3-pip"),
        (case(pip={"present": False, "is_debians": True, "in_venv": True}), "apt-get install python3-venv"),
    ],
)
def test_the_fix_goes_to_the_real_cause(image, advice):
    (finding,) = checks.judge(image)
    assert advice in finding.fix


def test_an_import_that_needs_a_driver_is_left_for_the_gpu():
    assert imports.left_for_the_gpu(importing(NO_DRIVER, "cupy")) == ["cupy"]
    assert imports.left_for_the_gpu(importing("ImportError: libcudart.so.12: cannot open")) == []


def test_the_usable_gpus_are_those_that_every_package_runs_on():
    assert hardware.usable_archs(case(extensions=[ext("compute_50")])) == ("sm_70", "sm_80", "sm_86")
    assert hardware.usable_archs(case(extensions=[ext("sm_89", "sm_90")])) == ("sm_89",)


def test_the_oldest_driver_is_the_highest_of_the_floors():
    assert hardware.oldest_usable_driver(case()) == "450.80.02"
    assert hardware.oldest_usable_driver(case(env={"NVIDIA_REQUIRE_CUDA": NVIDIAS})) == "515.43.04"
    assert hardware.oldest_usable_driver(case(extensions=[ext(cuda_major=12)])) == "525.60.13"


def test_the_list_of_names_is_that_of_the_checks():
    source = "".join(path.read_text() for path in (ROOT / "src/torchkiln/gate").rglob("*.py"))
    assert set(re.findall(r'Finding\(\s*"([^"]+)"', source)) == CHECK_NAMES


def test_every_check_has_a_case_here():
    elsewhere = {"platform", "credential-left-in", "nvcc-version", "cuda-compile", "gpu-trial", "torch-compile"}
    elsewhere |= {"start-fails", "healthcheck-broken", "port-unreachable", "stop-signal-ignored", "target-compile"}
    assert {check for check, _ in ERRORS + WARNINGS} == CHECK_NAMES - elsewhere


def test_the_manual_has_an_entry_for_every_check():
    entries = dict(re.findall(r"(?m)^### (\S+)\n\n(.*)", (ROOT / "docs/checks.md").read_text()))
    assert set(entries) == CHECK_NAMES
    assert {name for name, first_line in entries.items() if "cannot be waived" in first_line} == UNWAIVABLE
