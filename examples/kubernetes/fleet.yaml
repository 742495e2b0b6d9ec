# A fleet, to use instead of the StatefulSet. Any number of replicas will do, and those beyond the parallelism stand by.
apiVersion: v1
kind: Service
metadata:
  name: shardmux-fleet
spec:
  selector:
    app: shardmux-fleet
  ports:
    - name: admin
      port: 9100
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardmux-fleet
spec:
  replicas: 2
  strategy:
    # A new member is ready before an old one leaves.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app: shardmux-fleet
  template:
    metadata:
      labels:
        app: shardmux-fleet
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
            - name: SHARDMUX_SUBTASK__INDEX
              value: any
            - name: SHARDMUX_SUBTASK__PARALLELISM
              value: "8"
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
