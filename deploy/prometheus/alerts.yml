groups:
  - name: tensorferry
    rules:
      - alert: TensorferryMasterDown
        expr: up{job="tensorferry-master"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The master at {{ $labels.instance }} does not answer, so joins and jobs wait.

      - alert: TensorferryWorkersLost
        expr: increase(tensorferry_master_lost_workers_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The master at {{ $labels.instance }} has removed workers as dead.

      - alert: TensorferryHeartbeatsMissed
        expr: increase(tensorferry_missed_heartbeats_total[5m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The master is slow to answer {{ $labels.worker }}.

      # The second half is for a series that is born above zero, in which `increase` sees nothing.
      # Cancelling and the end of a stream are no faults.
      - alert: TensorferryTransfersFailing
        expr: |
          sum by (worker, transport, code) (
            increase(tensorferry_transfer_failures_total{code!~"CANCELLED|OUT_OF_RANGE"}[5m]) > 0
            or (
              tensorferry_transfer_failures_total{code!~"CANCELLED|OUT_OF_RANGE"} > 0
              unless tensorferry_transfer_failures_total offset 5m
            )
          )
        labels: {severity: warning}
        annotations:
          summary: Transfers of {{ $labels.worker }} over {{ $labels.transport }} fail with {{ $labels.code }}.

      # For clusters with RDMA. Elsewhere, TCP is the fastest that there is.
      - alert: TensorferryFellBackToTcp
        expr: |
          tensorferry_links{transport="tcp"} > 0
          and on (instance) tensorferry_fallbacks_total{transport="tcp", kind="path"} > 0
          and on () sum(tensorferry_links{transport="rdma"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Links of {{ $labels.worker }} use TCP while others use RDMA. `tensorferry status` says why.

      - alert: TensorferryRdmaCopies
        expr: |
          tensorferry_fallbacks_total{transport="rdma", kind=~"copy|staging"} > 0
          and on (instance) tensorferry_links{transport="rdma"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: RDMA on {{ $labels.worker }} has fallen back to {{ $labels.kind }}. `tensorferry status` says why.
