"""The stages that compile a wheel. They follow the Dockerfile of an image that has the row's torch and g++."""

import json
from collections.abc import Sequence

PYTHON = ["/opt/torchkiln/bin/python", "-IB"]
COMPILE_STAGE = "torchkiln-compile"
RESULT_STAGE = "torchkiln-compiled"
SCRIPT = """\
--mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=compile/compile.py,target=/run/compile.py"""
RESULT = f"""
FROM scratch AS {RESULT_STAGE}
COPY --from={COMPILE_STAGE} /compiled/ /
"""
ASKING_FOR_NVCC = f"""
FROM torchkiln AS {COMPILE_STAGE}
RUN {SCRIPT} \\
    {json.dumps([*PYTHON, "/run/compile.py", "nvcc"])}
{RESULT}"""
# Only the first two steps get the logins of the host's index and mirror. The package's own code runs in the last.
COMPILING = """
FROM torchkiln AS torchkiln-build-requires
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=compile/pins.txt,target=/run/pins.txt \\
    --mount=type=secret,id=torchkiln-index --mount=type=secret,id=torchkiln-ca \\
    {install}

FROM torchkiln AS torchkiln-build-system
RUN --mount=from=torchkiln-files,source=tools/system.sh,target=/run/torchkiln/system.sh \\
    --mount=type=secret,id=torchkiln-apt --mount=type=secret,id=torchkiln-ca,mode=0444 \\
    {system}
COPY --from=torchkiln-build-requires /out/files/ /

FROM torchkiln-build-system AS {stage}
RUN {options} \\
    --mount=from=torchkiln-files,source=compile/compile.json,target=/run/compile.json \\
    --mount=from=torchkiln-files,source=compile/source,target=/src,rw \\
    {compile}
"""


def compile_stages(apt: Sequence[str], max_gcc: int | None, toolkit: str | None, *, network: bool) -> str:
    """`toolkit` is an image whose /usr/local/cuda is lent to the compile."""
    options = [SCRIPT, "--mount=type=secret,id=torchkiln-ca" if network else "--network=none"]
    if toolkit:
        options.append("--mount=from=torchkiln-toolkit,source=/usr/local/cuda,target=/run/toolkit")
    variables = [f"TORCHKILN_APT={' '.join(sorted(apt))}", f"TORCHKILN_MAX_GCC={max_gcc or ''}"]
    stages = COMPILING.format(
        install=json.dumps([*PYTHON, "/run/torchkiln/install.py", "small"]),
        system=json.dumps(["env", *variables, "sh", "/run/torchkiln/system.sh", "packages"]),
        stage=COMPILE_STAGE,
        options=" \\\n    ".join(options),
        compile=json.dumps([*PYTHON, "/run/compile.py"]),
    )
    return (f"\nFROM {toolkit} AS torchkiln-toolkit\n" if toolkit else "") + stages + RESULT
