"""How the start of an image is judged, from what real programs print."""

import json
from dataclasses import replace

import pytest

from support.gate_doubles import ScriptedRunner
from support.scripted_gate import IMAGE, NO_GPU, ON_CPU, report
from support.starting import case_of, levels, start
from torchkiln.gate.checks import advice
from torchkiln.gate.inside import start as watcher
from torchkiln.oci.image import HealthCheck, ImageConfig
from torchkiln.runners.base import Outcome, OutOfResources

SERVER = replace(IMAGE, cmd=("python", "serve.py"), ports=("8000/tcp",), workdir="/app")
JOB = replace(SERVER, ports=())
TRACEBACK = 'Traceback (most recent call last):\n  File "/app/serve.py", line 3, in <module>\n    {}\n{}\n'


def said(code, output="", **seen):
    return Outcome(code, f"\nGATE_START {{}}\n{output}\nGATE_START {json.dumps(seen)}\n")


def raised(exception, line="main()"):
    return said(1, TRACEBACK.format(line, exception))


def judged(outcome, image=SERVER):
    return start(ScriptedRunner(outcome), image)


@pytest.mark.parametrize(
    ("outcome", "need"),
    [
        (raised("RuntimeError: Found no NVIDIA driver on your system."), "a GPU"),
        (raised("ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"), "a GPU"),
        (raised("AssertionError", "assert torch.cuda.is_available()"), "a GPU"),
        (said(127, "/start.sh: line 3: nvidia-smi: command not found"), "a GPU"),
        (raised("OSError: We couldn't connect to 'https://models.invalid' to load this file"), "a network"),
        (raised("redis.exceptions.ConnectionError: Error 111 connecting to db:6379."), "a network"),
        (said(2, "usage: serve.py [-h] model\nserve.py: error: the following arguments are required"), "arguments"),
        (raised("IndexError: list index out of range", "model = sys.argv[1]"), "arguments"),
        (raised("omegaconf.errors.MissingMandatoryValue: Missing mandatory value: data"), "arguments"),
        (raised("KeyError: 'HF_TOKEN'"), "a secret or a variable"),
        (said(1, "/start.sh: line 2: MODEL_ID: unbound variable"), "a secret or a variable"),
        (said(1, "Error: MODEL_NAME must be set"), "a secret or a variable"),
        (said(1, "/start.sh: line 2: MODEL_ID: Specify the model"), "a secret or a variable"),
        (raised("TypeError: int() argument is 'NoneType'", "int(os.getenv('PORT'))"), "a secret or a variable"),
        (said(1, "/start.sh: line 2: /app/.env: No such file or directory"), "a secret or a variable"),
        (raised("ImportError: no xformers\nHF_TOKEN is not set"), "a secret or a variable"),
        (raised("RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'"), "a GPU"),
        (said(1, "Mount your weights at /models."), "a mounted folder"),
    ],
)
def test_a_server_that_lacks_what_the_gate_withholds_is_not_judged(outcome, need):
    started = judged(outcome)
    assert (started.findings, started.not_judged) == ((), f"it needs {need}")


@pytest.mark.parametrize("image", [SERVER, JOB])
@pytest.mark.parametrize(
    "outcome",
    [
        raised("ImportError: cannot import name 'cached_download' from 'huggingface_hub'"),
        raised("SyntaxError: invalid syntax", "match os.environ['API_TOKEN']:"),
        said(1, 'ERROR:    Error loading ASGI app. Could not import module "main".'),
        said(2, "python: can't open file '/app/serve.py': [Errno 2] No such file or directory"),
        said(127, "No GPU was found, so this runs on the CPU.\n/bin/sh: 1: uvicorn: not found"),
        raised("\x1b[1;91mImportError: \x1b[0mno"),
        raised("OSError: libsndfile.so.1: cannot open shared object file: No such file or directory"),
        raised("FileNotFoundError: [Errno 2] No such file or directory: 'ffmpeg'", "in _execute_child"),
        raised("ImportError: no\nTraceback:\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n==="),
        raised("NameError: x\n\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace."),
        raised("PermissionError: [Errno 13] Permission denied: '/.cache'"),
        said(2, "Usage: flask run [OPTIONS]\nError: Could not import 'nope'."),
        said(127, "[FATAL tini (7)] exec jupyter failed: No such file or directory"),
        said(127, "/usr/bin/env: 'bash\r': No such file or directory"),
    ],
)
def test_a_program_or_a_module_that_is_not_there_fails_any_image(image, outcome):
    assert levels(judged(outcome, image)) == {"start-fails": "error"}


@pytest.mark.parametrize(
    "outcome",
    [
        raised("TypeError: launch() got an unexpected keyword argument 'queue'", "launch(token=os.environ['TOKEN'])"),
        said(2, "usage: serve.py [-h]\nserve.py: error: unrecognized arguments: --listen"),
        said(1, "[C ServerApp] Running as root is not recommended. Use --allow-root to bypass."),
        said(1, "CUDA is not available, so the CPU is used.\n" + TRACEBACK.format("1 / 0", "ZeroDivisionError: zero")),
        raised("TypeError: run() missing 1 required positional argument: 'tokenizer'"),
        said(2, "Usage: uvicorn [OPTIONS] APP\nError: Invalid value for '--port'"),
        said(139),
    ],
)
def test_any_other_exit_fails_only_a_server(outcome):
    assert levels(judged(outcome)) == {"start-fails": "error"}
    assert judged(outcome, JOB).findings == ()


def test_a_job_may_end_on_a_base_that_exposes_ports_for_tools():
    on_notebook_base = replace(SERVER, ports=("8888/tcp", "6006/tcp"), healthcheck=HealthCheck(("check",)))
    assert judged(said(0), on_notebook_base).summary == "ran to its end"
    assert levels(judged(said(0), replace(on_notebook_base, cmd=("jupyter", "lab")))) == {"start-fails": "error"}


def test_a_folder_of_the_image_that_its_user_cannot_write_fails_a_job_and_a_mount_point_does_not():
    image = replace(JOB, user="app")
    closed = raised("PermissionError: [Errno 13] Permission denied: '/app/models'")
    (finding,) = start(ScriptedRunner(closed, Outcome(0, "GATE_FILES True")), image).findings
    assert finding.level == "error" and "chown" in finding.fix
    assert judged(raised("PermissionError: [Errno 13] Permission denied: '/output'"), image).findings == ()


@pytest.mark.parametrize(("port", "found"), [("7860/tcp", {"port-unreachable": "warning"}), ("41234/tcp", {})])
def test_a_server_that_listens_on_another_port_than_it_exposes(port, found):
    assert levels(judged(said(0, loopback_ports=[port], settled=True, stopping=True))) == found


def test_a_command_that_reads_an_unset_variable_is_not_judged():
    refused = said(1, "Error: '' is not a valid port number.")
    image = replace(SERVER, cmd=("sh", "-c", "gunicorn --bind :$PORT app"))
    assert judged(refused, image).not_judged == "it needs the variable PORT"
    assert judged(refused, replace(image, env={"PORT": ""})).findings
    assert judged(refused, replace(image, cmd=("sh", "-c", "gunicorn --bind :${PORT:-x} app"))).findings


@pytest.mark.parametrize(
    "outcome",
    [
        raised("OSError: Incorrect path_or_model_id: '/models/llama'."),
        said(2, "python: can't open file '/workspace/a.py'"),
    ],
)
def test_a_path_in_an_absent_folder_is_for_users_to_mount(outcome):
    absent = Outcome(1, "FileNotFoundError")
    assert "mounted folder" in start(ScriptedRunner(outcome, absent, absent), SERVER).not_judged
    assert start(ScriptedRunner(outcome, Outcome(0, "GATE_FILES True")), SERVER).findings


def test_a_server_that_calls_the_images_own_code_is_not_blamed_for_it():
    frames = [
        "/usr/lib/python3.10/site-packages/uvicorn/importer.py",
        "/usr/lib/python3.10/importlib/a.py",
        "/app/b.py",
    ]
    case = case_of(SERVER)
    case = replace(case, facts=replace(case.facts, modules={"uvicorn": "uvicorn"}))
    assert advice.for_error(case, "No module named 'lost'", frames).startswith("Copy lost into the image")
    assert advice.for_error(case, "No module named 'lost'", frames[:2]).startswith("uvicorn imports lost")


def test_code_in_a_volume_is_for_users_to_mount():
    outcome = said(2, "python: can't open file '/app/serve.py': [Errno 2] No such file or directory")
    assert judged(outcome, replace(SERVER, volumes=("/app",))).not_judged.startswith("it needs a mounted folder")


def test_a_worker_that_cannot_load_is_found_behind_a_supervisor_that_lives_on():
    crash = TRACEBACK.format("import cv2", "ModuleNotFoundError: No module named 'cv2'")
    running = {"open_ports": ["8000/tcp"], "settled": True, "stopping": True}
    assert levels(judged(said(0, crash, **running))) == {"start-fails": "error"}
    assert judged(said(0, crash, answers=True, **running)).findings == ()
    supervised = said(0, "INFO spawnerr: can't find command 'uvicorn'\nINFO gave up: api", stopping=True)
    assert "uvicorn" in judged(supervised).findings[0].seen
    assert judged(said(0, f"{crash}That plug-in is off.\nServing on 8000", **running)).findings == ()


@pytest.mark.parametrize(
    ("seen", "found"),
    [
        ({"process_1": "bash", "handles_signal": True}, True),
        ({"process_1": "python", "settled": True}, True),
        ({"process_1": "python"}, False),  # it was still starting
        ({"process_1": "python", "settled": True, "handles_signal": True}, False),
        ({"process_1": "tini", "settled": True}, False),
        ({"settled": True}, False),  # under Apptainer, which has its own init
    ],
)
def test_a_kill_is_a_finding_only_if_the_signal_never_arrived(seen, found):
    assert bool(judged(said(None, stopping=True, outlived_signal=True, **seen), JOB).findings) == found


@pytest.mark.parametrize(
    ("answer", "found"), [("Connection refused", True), ("HTTP Error 404: Not Found", True), ("HTTP Error 503", False)]
)
def test_a_health_check_that_asks_in_the_wrong_place(answer, found):
    outcome = said(0, open_ports=["8000/tcp"], health_output=answer, settled=True, stopping=True)
    assert bool(judged(outcome, replace(SERVER, healthcheck=HealthCheck(("check",)))).findings) == found


def test_what_a_stand_in_user_cannot_do_is_not_judged():
    outcome = replace(raised("PermissionError: [Errno 13] Permission denied: '/app/log'"), replaced_user="root")
    assert (judged(outcome).findings, bool(judged(outcome).not_judged)) == ((), True)


def test_an_application_that_is_too_large_for_the_machine_is_not_judged():
    assert "memory" in judged(OutOfResources("killed")).not_judged


@pytest.mark.parametrize("cmd", [(), ("python3",), ("/bin/bash",)])
def test_a_shell_takes_no_job(cmd):
    assert start(ScriptedRunner(), replace(SERVER, cmd=cmd)).not_judged


def test_no_secret_of_the_output_is_reported():
    started = judged(said(1, "cannot use made-up-value"), replace(SERVER, env={"API_KEY": "made-up-value"}))
    assert "made-up-value" not in repr(started) and "cannot use ***" in started.findings[0].seen
    assert "made-up" not in repr(judged(raised("ValueError: {'api_key': 'made-up-value'}")))
    assert "made-up" not in repr(judged(said(127, exec_error="app --token made-up-value: No such file")).findings)


def test_the_gate_starts_the_image_on_the_gpu_where_a_missing_gpu_is_no_excuse(trial):
    trial.finds(case=case_of(SERVER))
    no_driver = raised("RuntimeError: No CUDA GPUs are available")
    verdict = trial(report(), no_driver, image=SERVER)
    assert trial.runner.jobs[1].gpus and verdict.failure == "The image failed a check: start-fails."
    assert trial(report(), no_driver, image=SERVER, waive=("start-fails",)).passed
    on_cpu = trial(ON_CPU, no_driver, image=SERVER, found=NO_GPU)
    assert on_cpu.passed and "the image's own command (it needs a GPU)" in on_cpu.not_run


@pytest.mark.parametrize(("name", "number"), [("SIGTERM", 15), ("int", 2), ("3", 3), ("SIGRTMIN+3", 37), ("USR1", 10)])
def test_each_spelling_of_a_stop_signal(name, number):
    assert watcher.signal_number(name) == number


def test_a_health_check_in_shell_form_runs_in_the_images_shell():
    settings = {"Healthcheck": {"Test": ["CMD-SHELL", "a || b"], "StartPeriod": 90 * 10**9}, "Shell": ["bash", "-c"]}
    assert ImageConfig.of("id", "", settings, (), ()).healthcheck == HealthCheck(("bash", "-c", "a || b"), 30, 90)
    assert ImageConfig.of("id", "", {"Healthcheck": {"Test": ["NONE"]}}, (), ()).healthcheck is None
