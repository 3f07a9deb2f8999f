# The other ranks find the first as tensorferry-bench-0.tensorferry-bench.
apiVersion: v1
kind: Service
metadata:
  name: tensorferry-bench
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/component: bench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tensorferry-bench
  labels: &labels
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/component: bench
spec:
  completionMode: Indexed
  completions: &ranks 4
  parallelism: *ranks
  backoffLimit: 0
  template:
    metadata:
      labels: *labels
    spec:
      subdomain: tensorferry-bench
      restartPolicy: Never
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: tensorferry
          image: tensorferry
          args:
            - bench
            - --pattern=all-pairs
            - --ports=7430-7469
          env:
            - {name: WORLD_SIZE, value: "4"}  # The same as completions.
            - {name: TENSORFERRY_TRANSPORT, value: tcp}
          resources:
            requests: {cpu: 1, memory: 1Gi}
