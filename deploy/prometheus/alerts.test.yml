# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy volume is quiet, whatever it met long ago
    interval: 1m
    input_series:
      - {series: 'rbc_start_time_seconds{volume="v",node="a"}', values: -9000+0x20}
      - {series: 'rbc_integrity_failures_total{volume="v",node="a"}', values: 3+0x20}
      - {series: 'rbc_rollbacks_accepted{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_damaged_blocks{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_state{volume="v",node="a",state="waiting"}', values: 1 0+0x19}
      - {series: 'rbc_state{volume="v",node="a",state="failed"}', values: 0+0x20}
      - {series: 'rbc_nodes{volume="v",node="a"}', values: 2+0x20}
      - {series: 'rbc_live_copies{volume="v",node="a"}', values: 1+0x5 2+0x14}
      - {series: 'rbc_ledger_up{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_pending_flushes{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_request_duration_seconds_count{volume="v",node="a",operation="flush"}', values: 0+9x20}
      - {series: 'rbc_state{volume="w",node="b",state="waiting"}', values: 1+0x20}
      - {series: 'rbc_device_up{volume="w",node="a"}', values: 1+0x20}
      - {series: 'rbc_lag_bytes{volume="v",node="a",peer="b"}', values: 0+0x18 30000000 30000000}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []

  - name: each alert fires
    interval: 1m
    input_series:
      - {series: 'rbc_start_time_seconds{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_start_time_seconds{volume="gone",node="a"}', values: 0 0 stale}
      - {series: 'rbc_integrity_failures_total{volume="v",node="a"}', values: 3+0x20}
      - {series: 'rbc_rollbacks_accepted{volume="v",node="a"}', values: 0 1+0x19}
      - {series: 'rbc_damaged_blocks{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_state{volume="v",node="a",state="needs-consent"}', values: 1+0x20}
      - {series: 'rbc_state{volume="v",node="b",state="failed"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="v",node="a"}', values: 2+0x20}
      - {series: 'rbc_live_copies{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_primary{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_catch_up_idle_seconds{volume="v",node="a",peer="b"}', values: 0+60x20}
      - {series: 'rbc_ledger_up{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_pending_flushes{volume="v",node="c"}', values: 1+0x20}
      - {series: 'rbc_request_duration_seconds_count{volume="v",node="c",operation="flush"}', values: 7+0x20}
      - {series: 'rbc_ledger_degraded{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_lag_bytes{volume="v",node="a",peer="b"}', values: 30000000+0x20}
      - {series: 'rbc_request_duration_seconds_bucket{volume="v",operation="flush",le="0.8"}', values: 0+1x20}
      - {series: 'rbc_request_duration_seconds_bucket{volume="v",operation="flush",le="+Inf"}', values: 0+2x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcIntegrityFailure"}', value: 1}
          - {labels: '{alertname="RbcDamagedBlocks"}', value: 1}
          - {labels: '{alertname="RbcRollbackAccepted"}', value: 1}
          - {labels: '{alertname="RbcClosed"}', value: 1}
          - {labels: '{alertname="RbcFlushesStuck"}', value: 1}
          - {labels: '{alertname="RbcNodeFailed"}', value: 1}
          - {labels: '{alertname="RbcRedundancyLost"}', value: 1}
          - {labels: '{alertname="RbcVolumeUnseen"}', value: 1}
          - {labels: '{alertname="RbcCatchUpStalled"}', value: 1}
          - {labels: '{alertname="RbcLedgerDown"}', value: 1}
          - {labels: '{alertname="RbcEndorserLost"}', value: 1}
          - {labels: '{alertname="RbcBackupLagging"}', value: 1}
          - {labels: '{alertname="RbcSlowFlushes"}', value: 1}
