# A master, and four workers with a GPU and RDMA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../tcp
components:
  - ../rdma-pods
