FROM torchkiln
# The path of Kubeflow's own example, so that jobs written for it need only this image's name.
COPY mnist.py *-ubyte.gz README.md /opt/mnist/src/
USER 1000
WORKDIR /tmp
ENTRYPOINT ["python", "/opt/mnist/src/mnist.py"]
