# A master and four workers that need nothing but the pod network.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - master.yaml
  - workers.yaml
components:
  - ../pods
