# Measures GPUDirect between four pods, and fails rather than take a slower path.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../bench-tcp
components:
  - ../rdma-pods
patches:
  - target:
      kind: Job
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --device=cuda}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --no-staging}
