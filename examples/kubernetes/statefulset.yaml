apiVersion: v1
kind: Service
metadata:
  name: shardmux
spec:
  clusterIP: None
  selector:
    app: shardmux
  ports:
    - name: admin
      port: 9100
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardmux
spec:
  # Change this and SHARDMUX_SUBTASK__PARALLELISM together, in one apply.
  replicas: 2
  serviceName: shardmux
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: shardmux
  template:
    metadata:
      labels:
        app: shardmux
    spec:
      serviceAccountName: shardmux
      # drain_timeout, up to 10 s for the last snapshot, and 2 s for the last events.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shardmux
          image: shardmux:0.3.0
          args: [run, --config, /etc/shardmux/shardmux.toml, --log-format, json]
          env:
            - name: SHARDMUX_SUBTASK__PARALLELISM
              value: "2"
            - name: AWS_REGION
              value: us-east-1
          ports:
            - name: admin
              containerPort: 9100
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources:
            # source.max_buffer and 128 MiB.
            requests: {cpu: 250m, memory: 384Mi}
            limits: {memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/shardmux}
      volumes:
        - name: settings
          configMap: {name: shardmux}
