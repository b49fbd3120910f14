"""Failures that can be the host's or the image's, in the words of torch, cuDNN and Triton."""

import pytest

from support.gate_doubles import ScriptedRunner, evidence
from torchkiln.errors import ImageError, MachineError
from torchkiln.gate.host_faults import Needs, blame_after_training
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.training import train
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, Outcome

ERROR_803 = "Error 803: system has unsupported display driver / cuda driver combination"
ERROR_804 = "Error 804: forward compatibility was attempted on non supported HW"
NO_LINK = [
    "Could not load library libcudnn_cnn_infer.so.8. Error: libcuda.so: cannot open shared object file: No such file",
    "/usr/bin/ld: cannot find -lcuda: No such file or directory",
    "AssertionError: libcuda.so cannot found!",
]
NO_ROOM = [
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "RuntimeError: cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
    "RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR",
    "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
]


def free(mib, **seen):
    return {"cards": [{"name": "Tesla T4", "capability": [7, 5], "free_mib": mib}], **seen}


def rig_with(*outcomes):
    runner = ScriptedRunner(*outcomes)
    runner.reserved = Gpus()
    return Launcher(runner, ImageConfig("sha256:abc", "linux/amd64"), 9, gpus=runner.reserved)


def in_training(said, seen, needs):
    with pytest.raises(ImageError):
        train(rig_with(Outcome(1, evidence(**seen).output + said)), Claims(), needs)


def behind_the_driver_probe(said, seen, needs):
    blame_after_training(rig_with(), needs, Outcome(1, evidence(**seen).output + said))


def in_a_users_test(said, seen, needs):
    blame_after_training(rig_with(evidence(**seen)), needs, Outcome(1, said))


@pytest.fixture(params=[in_training, behind_the_driver_probe, in_a_users_test])
def blame(request):
    """Gives what is said of the host, or "image"."""

    def blame(said, seen, cuda="11.7"):
        try:
            request.param(said, seen, Needs(cuda))
        except MachineError as error:
            assert error.output == said
            return str(error)
        return "image"

    return blame


@pytest.mark.parametrize(("said", "code"), [(ERROR_803, 803), (ERROR_804, 804)])
def test_a_compat_driver_is_the_fault_of_whoever_put_it_first(blame, said, code):
    blamed = blame(said, {"compat_error": code})
    assert f"CUDA error {code}" in blamed and "--disable-hook enable-cuda-compat" in blamed
    assert blame(said, {}) == "image"


@pytest.mark.parametrize("said", NO_LINK)
def test_libcuda_so_is_the_hosts_to_give(blame, said):
    assert "libcuda.so.1 only" in blame(said, {"lacks_link": True})
    assert blame(said, {}) == "image"


@pytest.mark.parametrize(
    "said", ["/usr/bin/ld: cannot find -lcudart", "libcudnn.so.8: cannot open shared object file", *NO_ROOM[:1]]
)
def test_a_missing_link_excuses_nothing_else(blame, said):
    assert blame(said, {"lacks_link": True}) == "image"


@pytest.mark.parametrize("said", NO_ROOM)
def test_a_library_that_cannot_start_is_excused_only_on_a_nearly_full_card(blame, said):
    assert "only 1800 MiB" in blame(said, free(1800), cuda="11.3")
    assert "only 1800 MiB" in blame(said, free(1800, driver_cuda=[11, 4]), cuda="11.8")
    assert "only 600 MiB" in blame(said, free(600), cuda="12.4")
    assert blame(said, free(1800), cuda="11.7") == "image"
    assert blame(said, free(9000), cuda="11.3") == "image"


def test_a_nearly_full_card_excuses_nothing_else(blame):
    assert blame("ImportError: undefined symbol", free(1800), cuda="11.3") == "image"


def test_a_card_that_an_extension_lacks_does_not_excuse_a_library():
    assert behind_the_driver_probe(NO_ROOM[0], free(9000), Needs("11.7", ("sm_86",))) is None


def test_a_later_job_may_lose_the_driver_that_training_had():
    with pytest.raises(MachineError, match="CUDA_ERROR_UNKNOWN"):
        behind_the_driver_probe("RuntimeError: No CUDA GPUs are available", {"error": "CUDA_ERROR_UNKNOWN"}, Needs())


def test_error_802_leads_to_the_fabric_manager():
    said = "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
    with pytest.raises(MachineError, match=r"(?s)CUDA_ERROR_SYSTEM_NOT_READY.*nvidia-fabricmanager"):
        behind_the_driver_probe(said, {"error": "CUDA_ERROR_SYSTEM_NOT_READY"}, Needs())
