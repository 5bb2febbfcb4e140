# Values for the prometheus-adapter Helm chart: each pod's mean queue time, or 0 when it is idle.
# In microseconds, because the autoscaler keeps only three decimals.
rules:
  custom:
    - seriesQuery: warpline_stage_seconds_count{stage="queue"}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^.*$, as: warpline_queue_microseconds}
      metricsQuery: >-
        1e6 * sum by (<<.GroupBy>>) (rate(warpline_stage_seconds_sum{stage="queue",<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(warpline_stage_seconds_count{stage="queue",<<.LabelMatchers>>}[2m])), 1)
