# Reads the last 12 hours once. It has a state of its own, so it does not disturb the StatefulSet.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardmux-backfill
spec:
  completionMode: Indexed
  # All subtasks must run at once, since a child shard waits for its parent on another.
  completions: 4
  parallelism: 4
  podFailurePolicy:
    rules:
      # A retry fixes neither bad settings nor expired records.
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 4]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: shardmux
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: settings, configMap: {name: shardmux}}]
      containers:
        - name: shardmux
          image: shardmux:0.3.0
          args:
            - run
            - --config=/etc/shardmux/shardmux.toml
            - --state=s3://my-bucket/jobs/billing-backfill
            - --parallelism=4
            - --from=12h
            - --until-caught-up
          env: [{name: AWS_REGION, value: us-east-1}]
          resources: {requests: {cpu: 250m, memory: 384Mi}, limits: {memory: 384Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: settings, mountPath: /etc/shardmux}]
