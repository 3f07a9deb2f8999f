# What all pods have: the token, and no privileges.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: StatefulSet|Job
    patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: any
      spec:
        template:
          spec:
            automountServiceAccountToken: false
            # A Service's variables could begin with TENSORFERRY_ too.
            enableServiceLinks: false
            securityContext:
              runAsNonRoot: true
              runAsUser: 7420
              runAsGroup: 7420
              fsGroup: 7420
              # Or each restart would open the master's journal to the group.
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: tensorferry
                env:
                  - name: TENSORFERRY_TOKEN
                    valueFrom:
                      secretKeyRef: {name: tensorferry, key: token}
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities:
                    drop: [ALL]
