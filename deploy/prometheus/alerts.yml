# Alert rules for rbc. docs/recovery.md says what to do about each state.
groups:
  - name: rbc
    rules:
      - alert: RbcIntegrityFailure
        # The scrub after a start can find them all before the first scrape.
        expr: >-
          rbc_integrity_failures_total > 0
          and (increase(rbc_integrity_failures_total[1h]) > 0 or time() - rbc_start_time_seconds < 3600)
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.node }} has returned corrupt or old data of {{ $labels.volume }}.
          action: Read the node's log. The disk is failing, or the host is attacking it.

      - alert: RbcDamagedBlocks
        expr: rbc_damaged_blocks > 0
        labels: {severity: critical}
        annotations:
          summary: No running node has {{ $value }} blocks of {{ $labels.volume }}.
          action: Start any node that is down, and run `rbc scrub` on {{ $labels.node }}.

      - alert: RbcRollbackAccepted
        expr: rbc_rollbacks_accepted > min_over_time(rbc_rollbacks_accepted[1d])
        labels: {severity: warning}
        annotations:
          summary: Someone has consented to a rollback of {{ $labels.volume }}.
          action: Check the data against a source outside the volume.

      - alert: RbcClosed
        expr: rbc_state{state=~"waiting|needs-consent"} == 1 unless on (volume) rbc_device_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.volume }} serves no I/O: {{ $labels.node }} is in the state {{ $labels.state }}.'
          action: Do what `rbc status` says.

      - alert: RbcFlushesStuck
        expr: >-
          rbc_pending_flushes > 0 and on (volume, node)
          increase(rbc_request_duration_seconds_count{operation="flush"}[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No flush of {{ $labels.volume }} completes, so nothing can be committed.
          action: Bring back a backup or the ledger.

      - alert: RbcNodeFailed
        expr: rbc_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.node }} of {{ $labels.volume }} has failed.
          action: Replace its disk, as `rbc status` says.

      - alert: RbcRedundancyLost
        expr: max by (volume) (rbc_live_copies) < max by (volume) (rbc_nodes)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.volume }} has only {{ $value }} live, complete copies.'
          action: Bring the missing node back, and reboot no other meanwhile.

      - alert: RbcVolumeUnseen
        expr: >-
          group by (volume) (last_over_time(rbc_start_time_seconds[1d]))
          unless group by (volume) (rbc_start_time_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No node of {{ $labels.volume }} answers.
          action: Start its nodes. If you have retired the volume, this ends in a day.

      - alert: RbcCatchUpStalled
        expr: rbc_catch_up_idle_seconds > 300 and on (volume, node) rbc_primary == 1
        labels: {severity: warning}
        annotations:
          summary: The copy of {{ $labels.volume }} to {{ $labels.peer }} has stopped moving.
          action: See `rbc status` on {{ $labels.peer }}.

      - alert: RbcLedgerDown
        expr: rbc_ledger_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} cannot use the ledger of {{ $labels.volume }}.'
          action: Bring it back before any node stops. Never restore it from a backup.

      - alert: RbcEndorserLost
        expr: rbc_ledger_degraded == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger of {{ $labels.volume }} has lost an endorser, and may not survive another.
          action: Run `rbc ledger status`, and then `rbc ledger replace`.

      - alert: RbcBackupLagging
        expr: min_over_time(rbc_lag_bytes[5m]) > 16 * 1024 * 1024
        labels: {severity: warning}
        annotations:
          summary: Backup {{ $labels.peer }} of {{ $labels.volume }} cannot keep up.
          action: Check its disk and its network.

      - alert: RbcSlowFlushes
        expr: histogram_quantile(0.99, rate(rbc_request_duration_seconds_bucket{operation="flush"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One flush in a hundred on {{ $labels.volume }} takes over half a second.
          action: Check the disks, the network and, if flushes are anchored, the ledger.
