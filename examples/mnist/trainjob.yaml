# For Kubeflow Trainer 2.x, which gives each pod the PET_* variables that torchrun reads.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: mnist
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: ghcr.io/acme/mnist:mnist-2.8.0-cuda12.8
    command: ["torchrun", "/opt/mnist/src/mnist.py", "--min-accuracy", "0.95"]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 1
