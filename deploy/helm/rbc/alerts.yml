# Alert rules for rbc. docs/troubleshooting.md says what to do about each state.
#
# What concerns a whole volume is one alert, however many nodes report it. An alert is left out while
# one for its cause is pending or firing, so the order of the rules matters.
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
        expr: max by (volume, volume_id) (rbc_damaged_blocks) > 0
        labels: {severity: critical}
        annotations:
          summary: No running node has {{ $value }} blocks of {{ $labels.volume }}.
          action: Start any node that is down, and run `rbc scrub` on each.

      - alert: RbcRollbackDetected
        expr: group by (volume, volume_id) (rbc_rollbacks_detected > min_over_time(rbc_rollbacks_detected[1d]))
        labels: {severity: critical}
        annotations:
          summary: A disk of {{ $labels.volume }} has come back older than its node had left it.
          action: Run `rbc history`. Unless someone has restored that disk, the host is attacking it, or it loses synced writes.

      - alert: RbcRollbackAccepted
        expr: group by (volume, volume_id) (rbc_rollbacks_accepted > min_over_time(rbc_rollbacks_accepted[1d]))
        labels: {severity: warning}
        annotations:
          summary: Someone has consented to a rollback of {{ $labels.volume }}.
          action: Check the data against a source outside the volume.

      - alert: RbcClosed
        expr: >-
          group by (volume, volume_id) (rbc_state{state=~"waiting|needs-consent"} == 1)
          unless on (volume, volume_id) rbc_device_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.volume }} serves no I/O.'
          action: Do what `rbc status` says.

      - alert: RbcRecordLost
        expr: >-
          group by (volume, volume_id) (rbc_record_lost == 1)
          unless on (volume, volume_id) ALERTS{alertname="RbcClosed"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The ledger has lost the record of {{ $labels.volume }}, which stops at the next fault.
          action: Do what `rbc status` says, and restart no node meanwhile.

      - alert: RbcDiskHangs
        expr: rbc_disk_request_age_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.volume }} on {{ $labels.node }} does not answer.
          action: Mend or replace it. If that node is the primary, take over on a backup.

      - alert: RbcFlushesStuck
        expr: >-
          rbc_pending_flushes > 0 and on (volume, volume_id, node)
          increase(rbc_request_duration_seconds_count{operation="flush"}[2m]) == 0
          unless on (volume, volume_id, node) ALERTS{alertname="RbcDiskHangs"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No flush of {{ $labels.volume }} completes, so nothing can be committed.
          action: Bring back a backup or the ledger.

      - alert: RbcNodeFailed
        expr: rbc_state{state="failed"} == 1 unless on (volume, volume_id, node) rbc_removed == 1
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.node }} of {{ $labels.volume }} has failed.
          action: Replace its disk, as `rbc status` says.

      - alert: RbcTooFewBackups
        expr: >-
          group by (volume, volume_id) (rbc_anchored == 1 and on (volume, volume_id, node) rbc_nodes > 1)
          unless on (volume, volume_id) ALERTS{alertname="RbcClosed"}
        # Time for a backup to reboot.
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.volume }} has too few backups, so the loss of a disk can now lose data.'
          action: Bring a backup back, and reboot no other node meanwhile.

      - alert: RbcRedundancyLost
        expr: >-
          max by (volume, volume_id) (rbc_live_copies) < max by (volume, volume_id) (rbc_nodes)
          unless on (volume, volume_id) ALERTS{alertname=~"RbcClosed|RbcTooFewBackups"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.volume }} has only {{ $value }} live, complete copies.'
          action: Bring the missing node back, and reboot no other meanwhile.

      - alert: RbcVolumeUnseen
        # The last line is for the day after an upgrade from 0.1.0, whose series have no volume_id.
        expr: >-
          group by (volume, volume_id) (last_over_time(rbc_start_time_seconds[1d]))
          unless group by (volume, volume_id) (rbc_start_time_seconds)
          unless group by (volume) (rbc_start_time_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No node of {{ $labels.volume }} answers.
          action: Start its nodes. If you have retired the volume, this ends in a day.

      - alert: RbcCatchUpStalled
        expr: rbc_catch_up_idle_seconds > 300 and on (volume, volume_id, node) rbc_primary == 1
        labels: {severity: warning}
        annotations:
          summary: The copy of {{ $labels.volume }} to {{ $labels.peer }} has stopped moving.
          action: See `rbc status` on {{ $labels.peer }}.

      - alert: RbcEndorserLost
        expr: >-
          group by (volume, volume_id) (rbc_ledger_degraded == 1)
          unless on (volume, volume_id) ALERTS{alertname="RbcClosed"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger of {{ $labels.volume }} has lost an endorser, and may not survive another.
          action: Run `rbc ledger status`, and do what it says.

      - alert: RbcLedgerDown
        expr: >-
          group by (volume, volume_id) (rbc_ledger_up == 0)
          unless on (volume, volume_id) ALERTS{alertname=~"RbcClosed|RbcRecordLost|RbcEndorserLost"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The ledger of {{ $labels.volume }} is out of a node's reach, or takes no changes.
          action: Mend it before any node stops. Never restore it from a backup.

      - alert: RbcScrubOverdue
        expr: rbc_scrub_age_seconds > 15 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} has not read all of {{ $labels.volume }} back for over two weeks.'
          action: Run `rbc scrub` there, and check `scrub_rate` and `scrub_interval`.

      - alert: RbcSnapshotOverdue
        expr: min by (volume, volume_id) (rbc_snapshot_age_seconds) > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: The newest snapshot of {{ $labels.volume }} is over a day old.
          action: On the primary, read `journalctl -u 'rbc-snapshot@*'`, or under Kubernetes the log of the snapshot's Job.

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
