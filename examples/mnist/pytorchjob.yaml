# For Kubeflow's Training Operator 1.x, which gives each pod RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: mnist
spec:
  runPolicy:
    backoffLimit: 3
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: ghcr.io/acme/mnist:mnist-2.8.0-cuda12.8
              args: ["--min-accuracy", "0.95"]
              resources:
                limits:
                  nvidia.com/gpu: 1
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: ghcr.io/acme/mnist:mnist-2.8.0-cuda12.8
              args: ["--min-accuracy", "0.95"]
              resources:
                limits:
                  nvidia.com/gpu: 1
