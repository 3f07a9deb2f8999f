apiVersion: v1
kind: Service
metadata:
  name: tensorferry-master
spec:
  selector:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/component: master
  ports:
    - {name: control, port: 7420, targetPort: control}
    - {name: metrics, port: 7421, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorferry-master
  labels: &labels
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/component: master
spec:
  serviceName: tensorferry-master
  replicas: 1
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: tensorferry
          image: tensorferry
          args:
            - master
            - --listen=0.0.0.0:7420
            - --metrics=0.0.0.0:7421
            - --state-dir=/var/lib/tensorferry/state
          ports:
            - {name: control, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
          # Reading a long journal takes a while.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tensorferry}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
