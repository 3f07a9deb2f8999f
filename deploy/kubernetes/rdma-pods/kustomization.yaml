# Gives each worker, and each rank of the benchmark, a GPU and the node's RDMA cards.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: StatefulSet|Job
      labelSelector: app.kubernetes.io/component in (worker, bench)
    patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: any
      spec:
        template:
          spec:
            # Kubernetes gives added capabilities to root alone.
            securityContext:
              runAsNonRoot: false
              runAsUser: 0
            containers:
              - name: tensorferry
                image: tensorferry-gpu
                env:
                  - {name: TENSORFERRY_TRANSPORT, value: rdma}
                securityContext:
                  capabilities:
                    add: [IPC_LOCK]
                resources:
                  limits:
                    nvidia.com/gpu: 1
                    # The name is whatever the cluster's RDMA device plugin was given.
                    rdma/rdma_shared_device_a: 1
