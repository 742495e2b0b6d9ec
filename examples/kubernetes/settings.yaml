# What the StatefulSet, the fleet and the Job share. Change the stream, the sink, the bucket and the role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardmux
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/shardmux
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardmux
data:
  shardmux.toml: |
    state = "s3://my-bucket/jobs/billing"
    drain_timeout = "25s"

    [subtask]
    index = "auto"

    [source]
    streams = ["orders"]
    max_buffer = "256MiB"

    [sink]
    endpoint = "http://billing:8080/in"

    [dmux.sideline]
    sidelineResponseCodes = [422]

    [admin]
    listen = ":9100"
