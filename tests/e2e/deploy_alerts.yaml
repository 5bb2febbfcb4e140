# For `promtool test rules`. In each case nothing fires at first, and then exactly one alert does.
rule_files: [rules.yaml]
tests:
  # Every replica goes.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x5 stale}
      - {series: 'up{job="other"}', values: 1+0x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 7m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{alertname="WarplineDown"}', value: 1}]

  # One replica starts slowly, which is normal, and another never does.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'up{job="warpline",pod="b"}', values: 0+0x5 1+0x54}
      - {series: 'up{job="warpline",pod="c"}', values: 0+0x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{alertname="WarplineReplicaDown",pod="c"}', value: 1}]

  # One restart, then a second.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'warpline_launch_rows_count{pod="a"}', values: 0+9x10 0+9x10 0+9x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 23m
        exp_samples: [{labels: '{alertname="WarplineRestarting",pod="a"}', value: 1}]

  # Callers' mistakes do not count.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'warpline_requests_total{pod="a",code="INVALID_ARGUMENT"}', values: 0+50x30}
      - {series: 'warpline_requests_total{pod="a",code="INTERNAL"}', values: 0+0x20 1+0x9}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples: [{labels: '{alertname="WarplineInternalErrors",pod="a"}', value: 1}]

  # 4% refused, then 10%.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'warpline_requests_total{code="OK"}', values: 0+96x20 2010+90x20}
      - {series: 'warpline_requests_total{code="RESOURCE_EXHAUSTED"}', values: 0+4x20 90+10x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 36m
        exp_samples: [{labels: '{alertname="WarplineOverloaded"}', value: 1}]

  # 0.5% wait over 100 ms, then 5%.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'warpline_stage_seconds_bucket{pod="a",stage="queue",le="0.1"}', values: 0+995x20 20850+950x20}
      - {series: 'warpline_stage_seconds_bucket{pod="a",stage="queue",le="0.25"}', values: 0+1000x41}
      - {series: 'warpline_stage_seconds_bucket{pod="a",stage="queue",le="+Inf"}', values: 0+1000x41}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 36m
        exp_samples: [{labels: '{alertname="WarplineSlowQueue",pod="a"}', value: 1}]

  # 85% full, then 95%.
  - interval: 1m
    input_series:
      - {series: 'up{job="warpline",pod="a"}', values: 1+0x60}
      - {series: 'warpline_weights_bytes{pod="a"}', values: 85+0x20 95+0x20}
      - {series: 'warpline_weights_limit_bytes{pod="a"}', values: 100+0x41}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 32m
        exp_samples: [{labels: '{alertname="WarplineStoreNearlyFull",pod="a"}', value: 1}]
