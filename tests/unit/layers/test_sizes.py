from torchkiln.building.build import size_report


def test_each_byte_counts_once_though_the_base_is_torchkilns_too():
    ours = [
        ("RUN |1 TORCHKILN_PYTHON=3.10 sh /run/torchkiln/system.sh python # buildkit", 1e6),
        ("RUN |4 TORCHKILN_APT= sh /run/torchkiln/system.sh packages # buildkit", 240e6),
        ("WHEELS nvidia-cublas-cu11==11.10.3.66", 500e6),
        ("WHEELS nvidia-cudnn-cu11==8.5.0.96", 900e6),
        ("WHEELS torch==2.0.0", 1300e6),
        ("WHEELS nvidia-nvtx-cu11==11.7.91 pip==26.3.1", 7e6),
        ("BYTECODE", 17e6),
        ("BYTECODE", 4e6),
        ("FINISH links, users and login files", 900),
    ]
    assert size_report([("", 100e6), *ours, *ours, ("COPY / / # buildkit", 30e6)]) == (
        "the base 3.1 GB, NVIDIA's libraries 1.4 GB, torch 1.3 GB, apt's packages 240.0 MB, your Dockerfile 30.0 MB, "
        "bytecode 21.0 MB, other packages 7.0 MB"
    )
