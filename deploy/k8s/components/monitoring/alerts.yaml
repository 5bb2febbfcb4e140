apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: warpline
  namespace: warpline
spec:
  groups:
    - name: warpline
      rules:
        - alert: WarplineDown
          expr: absent(up{job="warpline"} == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica answers. Look for pending or crashing pods.
        - alert: WarplineReplicaDown
          expr: max by (namespace, pod) (up{job="warpline"}) == 0
          # Longer than the start-up probe waits.
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The replica does not answer. Its last log line says why it cannot start.
        - alert: WarplineRestarting
          expr: max by (namespace, pod) (resets(warpline_launch_rows_count[1h])) >= 2
          labels: {severity: warning}
          annotations:
            summary: The replica keeps restarting. Look for a faulty GPU or a low memory limit.
        - alert: WarplineInternalErrors
          expr: sum by (namespace, pod) (rate(warpline_requests_total{code=~"INTERNAL|UNKNOWN"}[5m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Requests fail through no fault of the caller. See the replica's log.
        - alert: WarplineOverloaded
          expr: >-
            sum by (namespace) (rate(warpline_requests_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
            / sum by (namespace) (rate(warpline_requests_total[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 5% of requests are refused or time out. Add replicas or raise the limit.
        - alert: WarplineSlowQueue
          expr: >-
            histogram_quantile(0.99,
            sum by (namespace, pod, le) (rate(warpline_stage_seconds_bucket{stage="queue"}[5m]))) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Over 1% of requests wait 100 ms for a lane. Add replicas.
        - alert: WarplineStoreNearlyFull
          expr: max by (namespace, pod) (warpline_weights_bytes / warpline_weights_limit_bytes) > 0.9
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Uploads will soon be refused. Delete weights or raise --max-weights-bytes.
