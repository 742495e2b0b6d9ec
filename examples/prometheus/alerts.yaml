groups:
  - name: shardmux
    rules:
      - alert: ShardmuxPossibleLoss
        # The loss may be found at the start, before any scrape has seen a zero.
        expr: shardmux_possible_loss_total > 0 unless shardmux_possible_loss_total == shardmux_possible_loss_total offset 1h
        labels:
          severity: critical
        annotations:
          summary: Records may have expired unread. The log names the shard.

      - alert: ShardmuxProblem
        # The window keeps the alert pending through the restarts of a crash loop.
        expr: max_over_time(shardmux_problems[1m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The job has a problem. Run shardmux status for its cause and what to do.

      - alert: ShardmuxBehind
        expr: shardmux_shard_lag_seconds > 15 * 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.shard }} is over 15 minutes behind. Run shardmux status."

      - alert: ShardmuxSnapshotOld
        expr: shardmux_snapshot_age_seconds > 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: No snapshot is being stored. Delivery pauses at snapshots.max_age.

      - alert: ShardmuxThrottled
        expr: rate(shardmux_shard_throttles_total[10m]) > 0.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }}/{{ $labels.shard }} shares its read quota with too many. Consider source.consumer."

      - alert: ShardmuxSubtaskDown
        # The last part is for a pod that is gone, and so is no longer scraped.
        expr: >
          avg_over_time(up{job="shardmux"}[1m]) < 1 or absent(up{job="shardmux"})
          or (count by (job) (shardmux_snapshot_age_seconds) < max by (job) (shardmux_parallelism))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A subtask is down, and its shards may have no reader. Run shardmux status.
