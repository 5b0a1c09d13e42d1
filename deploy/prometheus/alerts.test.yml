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
      - {series: 'rbc_rollbacks_detected{volume="v",node="a"}', values: 1+0x20}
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
      - {series: 'rbc_rollbacks_detected{volume="v",node="a"}', values: 0 1+0x19}
      - {series: 'rbc_damaged_blocks{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_state{volume="closed",node="a",state="needs-consent"}', values: 1+0x20}
      - {series: 'rbc_state{volume="v",node="b",state="failed"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="v",node="a"}', values: 3+0x20}
      - {series: 'rbc_live_copies{volume="v",node="a"}', values: 2+0x20}
      - {series: 'rbc_primary{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_catch_up_idle_seconds{volume="v",node="a",peer="b"}', values: 0+60x20}
      - {series: 'rbc_ledger_up{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_pending_flushes{volume="v",node="c"}', values: 1+0x20}
      - {series: 'rbc_request_duration_seconds_count{volume="v",node="c",operation="flush"}', values: 7+0x20}
      - {series: 'rbc_ledger_degraded{volume="short",node="a"}', values: 1+0x20}
      - {series: 'rbc_disk_request_age_seconds{volume="v",node="a"}', values: 0+60x20}
      - {series: 'rbc_scrub_age_seconds{volume="v",node="a"}', values: 1400000+60x20}
      - {series: 'rbc_lag_bytes{volume="v",node="a",peer="b"}', values: 30000000+0x20}
      - {series: 'rbc_request_duration_seconds_bucket{volume="v",operation="flush",le="0.8"}', values: 0+1x20}
      - {series: 'rbc_request_duration_seconds_bucket{volume="v",operation="flush",le="+Inf"}', values: 0+2x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcIntegrityFailure",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcDamagedBlocks",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcRollbackDetected",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcRollbackAccepted",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcClosed",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcDiskHangs",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcFlushesStuck",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcNodeFailed",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcRedundancyLost",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcVolumeUnseen",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcCatchUpStalled",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcLedgerDown",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcEndorserLost",severity="critical"}', value: 1}
          - {labels: '{alertname="RbcScrubOverdue",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcBackupLagging",severity="warning"}', value: 1}
          - {labels: '{alertname="RbcSlowFlushes",severity="warning"}', value: 1}

  - name: a power cut is one alert
    interval: 1m
    input_series:
      - {series: 'rbc_state{volume="v",node="a",state="waiting"}', values: 1+0x20}
      - {series: 'rbc_device_up{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_ledger_up{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_ledger_degraded{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="v",node="a"}', values: 2+0x20}
      - {series: 'rbc_live_copies{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_anchored{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_state{volume="v",node="b",state="waiting"}', values: 1+0x20}
      - {series: 'rbc_device_up{volume="v",node="b"}', values: 0+0x20}
      - {series: 'rbc_ledger_up{volume="v",node="b"}', values: 0+0x20}
      - {series: 'rbc_ledger_degraded{volume="v",node="b"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="v",node="b"}', values: 2+0x20}
      - {series: 'rbc_live_copies{volume="v",node="b"}', values: 0+0x20}
      - {series: 'rbc_anchored{volume="v",node="b"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcClosed",severity="critical"}', value: 1}

  - name: too few backups page, unless the volume was made without any
    interval: 1m
    input_series:
      - {series: 'rbc_anchored{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="v",node="a"}', values: 2+0x20}
      - {series: 'rbc_live_copies{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_anchored{volume="single",node="a"}', values: 1+0x20}
      - {series: 'rbc_nodes{volume="single",node="a"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcTooFewBackups",severity="critical"}', value: 1}

  - name: a lost record pages once
    interval: 1m
    input_series:
      - {series: 'rbc_record_lost{volume="v",node="a"}', values: 1+0x20}
      - {series: 'rbc_ledger_up{volume="v",node="a"}', values: 0+0x20}
      - {series: 'rbc_record_lost{volume="v",node="b"}', values: 1+0x20}
      - {series: 'rbc_ledger_up{volume="v",node="b"}', values: 0+0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcRecordLost",severity="critical"}', value: 1}

  - name: a planned removal is quiet
    interval: 1m
    input_series:
      - {series: 'rbc_state{volume="v",node="b",state="failed"}', values: 1+0x20}
      - {series: 'rbc_removed{volume="v",node="b"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a volume does not hide another of its name
    interval: 1m
    input_series:
      - {series: 'rbc_state{volume="v",node="a",volume_id="1",state="waiting"}', values: 1+0x20}
      - {series: 'rbc_device_up{volume="v",node="a",volume_id="2"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcClosed",severity="critical"}', value: 1}

  - name: an upgrade from series without an id is quiet
    interval: 1m
    input_series:
      - {series: 'rbc_start_time_seconds{volume="v",node="a"}', values: 0 0 stale}
      - {series: 'rbc_start_time_seconds{volume="v",volume_id="1",node="a"}', values: _ _ 0+0x18}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []

  - name: only a volume without a snapshot of the last day is overdue
    interval: 1m
    input_series:
      - {series: 'rbc_snapshot_age_seconds{volume="v",node="a"}', values: 100000+60x20}
      - {series: 'rbc_snapshot_age_seconds{volume="v",node="b"}', values: 100000+60x20}
      - {series: 'rbc_snapshot_age_seconds{volume="w",node="a"}', values: 86000+60x20}
    promql_expr_test:
      - expr: count by (alertname, volume) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RbcSnapshotOverdue",volume="v"}', value: 1}
