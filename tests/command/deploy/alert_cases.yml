# For `promtool test rules`. Each alert fires on its trouble, and stays quiet on what only looks like it.
rule_files:
  - ../../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tensorferry-master", instance="m"}', values: 1 1 0 1 0 0 0}
      - {series: 'tensorferry_master_lost_workers_total{instance="m"}', values: 4 4 4 4 4 5 5}
      - {series: 'tensorferry_missed_heartbeats_total{worker="often"}', values: 0+2x6}
      - {series: 'tensorferry_missed_heartbeats_total{worker="once"}', values: 0 0 0 1 1 1 1}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing", worker=""}', eval_time: 3m, exp_samples: []}
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TensorferryMasterDown"}', value: 1}
          - {labels: '{alertname="TensorferryWorkersLost"}', value: 1}
          - {labels: '{alertname="TensorferryHeartbeatsMissed", worker="often"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'tensorferry_transfer_failures_total{worker="again", code="ABORTED"}', values: 1x8 2 2}
      - {series: 'tensorferry_transfer_failures_total{worker="first", code="DATA_LOSS"}', values: _x8 1 1 1}
      - {series: 'tensorferry_transfer_failures_total{worker="long ago", code="ABORTED"}', values: 1x10}
      - {series: 'tensorferry_transfer_failures_total{worker="ends", code="OUT_OF_RANGE"}', values: 0+1x10}
    promql_expr_test:
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TensorferryTransfersFailing", worker="again"}', value: 1}
          - {labels: '{alertname="TensorferryTransfersFailing", worker="first"}', value: 1}

  # RDMA comes into use after three minutes.
  - interval: 1m
    input_series:
      - {series: 'tensorferry_links{instance="a", worker="a", transport="tcp"}', values: 1x6}
      - {series: 'tensorferry_fallbacks_total{instance="a", worker="a", transport="tcp", kind="path"}', values: 1x6}
      - {series: 'tensorferry_links{instance="b", worker="b", transport="rdma"}', values: 0 0 0 0 1 1 1}
      - {series: 'tensorferry_fallbacks_total{instance="b", worker="b", transport="rdma", kind="staging"}', values: 1x6}
      - {series: 'tensorferry_fallbacks_total{instance="b", worker="b", transport="rdma", kind="path"}', values: 1x6}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 3m, exp_samples: []}
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="TensorferryFellBackToTcp", worker="a"}', value: 1}
          - {labels: '{alertname="TensorferryRdmaCopies", worker="b"}', value: 1}
