apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorferry-worker
  labels: &labels
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/component: worker
spec:
  serviceName: tensorferry-worker
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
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
            - worker
            - --name=worker/$(POD_INDEX)
            - --master=tensorferry-master
            - --ports=7430-7469
            - --metrics=0.0.0.0:7421
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: TENSORFERRY_TRANSPORT, value: tcp}
          ports:
            - {name: metrics, containerPort: 7421}
          # No liveness probe: a worker that waits for its master must not be restarted.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: 1, memory: 1Gi}
