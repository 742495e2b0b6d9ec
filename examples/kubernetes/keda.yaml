# Scales the fleet on the job's highest lag, which any member serves.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: shardmux-fleet
spec:
  scaleTargetRef:
    name: shardmux-fleet
  minReplicaCount: 2
  # The parallelism. A failing sink raises the lag too, and more members would not fix that.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: metrics-api
      # Lag is a time, so it is not divided among the replicas.
      metricType: Value
      metadata:
        url: http://shardmux-fleet.default.svc:9100/job
        valueLocation: lag_seconds
        targetValue: "30"
