# Application images on the same torch 2.0.0 image, with real packages. A link is a public report of that kind.
ARG IMAGE
FROM $IMAGE AS base
USER root
ARG PIP_CERT=/run/secrets/ca PIP_NO_CACHE_DIR=1 DEBIAN_FRONTEND=noninteractive KEEP="torch==2.0.0 numpy<2"
RUN ln -s "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" /site
WORKDIR /app

FROM base AS with-gradio
RUN --mount=type=secret,id=ca pip install $KEEP gradio==5.49.1
RUN apt-get update && apt-get install -y --no-install-recommends tini
RUN echo 'import gradio; gradio.Interface(str.upper, "text", "text").launch()' >app.py
ENTRYPOINT ["tini", "--"]
CMD ["python", "app.py"]

# Broken

# SYSTRAN/faster-whisper#717
FROM base AS ctranslate2-for-another-cuda
RUN --mount=type=secret,id=ca pip install $KEEP ctranslate2==4.5.0

# danielgatis/rembg#668
FROM base AS onnxruntime-for-another-cuda
RUN --mount=type=secret,id=ca pip install $KEEP onnxruntime-gpu==1.19.2

FROM base AS cupy-for-another-cuda
RUN --mount=type=secret,id=ca pip install $KEEP cupy-cuda12x==13.3.0

# huggingface/transformers#29364
FROM base AS transformers-too-new
RUN --mount=type=secret,id=ca pip install $KEEP transformers==4.53.3

# attevon-llc/OpenTranscribe#500
FROM base AS dependency-moved
RUN --mount=type=secret,id=ca pip install $KEEP transformers==4.30.2 && pip install --no-deps tokenizers==0.15.2

# oobabooga/textgen#6917
FROM base AS no-libgomp
RUN --mount=type=secret,id=ca pip install $KEEP lightgbm==4.3.0
RUN ! dpkg -s libgomp1 || dpkg --purge --force-depends libgomp1

# vllm-project/vllm#4195
FROM base AS nccl-replaced
RUN echo 'int ncclGetVersion(int *v) { return 0; }' \
  | gcc -shared -fPIC -Wl,-soname,libnccl.so.2 -x c - -o /site/nvidia/nccl/lib/libnccl.so.2

FROM base AS no-tesseract
RUN --mount=type=secret,id=ca pip install $KEEP pytesseract==0.3.13

# zefie/multi-tts#1
FROM base AS numba-cannot-cache
RUN --mount=type=secret,id=ca pip install $KEEP librosa==0.9.2 && useradd --uid 1000 --no-create-home app
ENV XDG_CACHE_HOME=/nonexistent TORCH_HOME=/tmp/torch TORCH_EXTENSIONS_DIR=/tmp/extensions TRITON_CACHE_DIR=/tmp/triton
USER app

# jhj0517/Whisper-WebUI#459
FROM base AS folder-not-writable
RUN useradd --uid 1000 --create-home app && echo 'import os; os.makedirs("/app/models/whisper")' >app.py
USER app
CMD ["python", "app.py"]

# IAHispano/Applio#1241
FROM with-gradio AS gradio-on-localhost
EXPOSE 7860

# gradio-app/gradio#7944
FROM with-gradio AS gradio-on-another-port
EXPOSE 8080

# StatCan/aaw-kubeflow-containers#514
FROM base AS kernel-in-another-environment
RUN --mount=type=secret,id=ca python -m venv /opt/lab && PIP_CONSTRAINT= /opt/lab/bin/pip install jupyter-server==2.14.2 ipykernel==6.29.5
ENV PATH=$PATH:/opt/lab/bin
EXPOSE 8888
CMD ["jupyter", "server", "--ip=0.0.0.0", "--allow-root"]

FROM base AS ssh-without-torch
RUN apt-get update && apt-get install -y --no-install-recommends openssh-server \
 && rm -f /etc/profile.d/torchkiln.sh /etc/environment

# Healthy

# Goekdeniz-Guelmez/Local-NotebookLM#18
FROM with-gradio AS gradio
ENV GRADIO_SERVER_NAME=0.0.0.0
EXPOSE 7860

# jhj0517/Whisper-WebUI#102, with more packages that have GPU code of their own
FROM base AS packages-for-this-cuda
RUN --mount=type=secret,id=ca pip install $KEEP ctranslate2==3.24.0 onnxruntime-gpu==1.18.1 cupy-cuda11x==13.3.0 \
    numba==0.60.0 bitsandbytes==0.42.0 torchaudio==2.0.1

# h2oai/h2ogpt#664: a server that downloads its model when it starts.
FROM base AS downloads-its-model
RUN --mount=type=secret,id=ca pip install $KEEP transformers==4.40.2 uvicorn==0.30.6 && useradd --uid 1000 --create-home app
RUN echo 'import transformers; app = transformers.AutoModel.from_pretrained("org/model")' >main.py
USER app
EXPOSE 8000
CMD ["uvicorn", "main:app", "--host", "0.0.0.0"]

FROM base AS ssh
RUN apt-get update && apt-get install -y --no-install-recommends openssh-server

# IMAGE, after the command that a finding advised.
FROM $IMAGE AS advised
USER root
ARG ADVICE PIP_CERT=/run/secrets/ca PIP_NO_CACHE_DIR=1 DEBIAN_FRONTEND=noninteractive
RUN --mount=type=secret,id=ca echo 'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/yes \
 && case $ADVICE in apt-get*) apt-get update ;; esac && eval "$ADVICE"

# A notebook base without torch, whose user's shell activates conda.
FROM python:3.10-slim-bookworm AS notebook-base
RUN --mount=type=secret,id=ca PIP_CERT=/run/secrets/ca pip install --no-cache-dir jupyter-server==2.14.2 ipykernel==6.29.5 \
 && useradd --uid 1000 --create-home --shell /bin/bash lab && echo 'PATH=/usr/local/bin:$PATH  # conda' >>/home/lab/.bashrc
USER lab
WORKDIR /home/lab
EXPOSE 8888
CMD ["jupyter", "server", "--ip=0.0.0.0"]
