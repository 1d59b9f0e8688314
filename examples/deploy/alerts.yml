# Prometheus rules for `prefix-ledger gc --watch --metrics-port 9477`, scraped as the job prefix-ledger-gc.
groups:
  - name: prefix-ledger
    rules:
      - alert: PrefixLedgerCollectorDown
        expr: absent(up{job="prefix-ledger-gc"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No collector answers, so stores grow and no other alert here can fire.

      - alert: PrefixLedgerDatabaseUnreachable
        expr: prefix_ledger_gc_database_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the ledger's database."

      - alert: PrefixLedgerCollectorStalled
        expr: time() - max by (run) (prefix_ledger_gc_last_pass_timestamp_seconds) > 30 * 60
        labels: {severity: warning}
        annotations:
          summary: No pass over {{ $labels.run }} has ended for 30 minutes. Its store may hang.

      - alert: PrefixLedgerDataAtRisk
        expr: max by (run, cause) (prefix_ledger_gc_problems{cause=~"terminal_missing|history_rewound|payload_corrupt"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has {{ $labels.cause }}. The view ledger.collectors has the message."

      - alert: PrefixLedgerCollectionFailing
        expr: max by (run, cause) (prefix_ledger_gc_problems{cause!~"terminal_missing|history_rewound|payload_corrupt"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Passes over {{ $labels.run }} keep meeting {{ $labels.cause }}.

      # Keep the threshold well above --min-age.
      - alert: PrefixLedgerBacklogOld
        expr: max by (run) (prefix_ledger_gc_oldest_collectable_age_seconds and prefix_ledger_holds == 0) > 2 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A key of {{ $labels.run }} has been collectable for two hours.

      - alert: PrefixLedgerHoldForgotten
        expr: max by (run) (prefix_ledger_holds) > 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: A hold has stopped the collection of {{ $labels.run }} for a day.

      - alert: PrefixLedgerCheckpointStuck
        expr: max by (run) (prefix_ledger_open_checkpoint_age_seconds) > 10 * 60
        labels: {severity: critical}
        annotations:
          summary: A checkpoint of {{ $labels.run }} has been open for 10 minutes.

      # Keep the threshold at a few times the jobs' checkpoint interval. What the redo log holds is safe without one.
      - alert: PrefixLedgerHeadOld
        expr: >
          max by (run) (
            prefix_ledger_head_age_seconds and prefix_ledger_run_finished == 0 unless prefix_ledger_redo_log_rollouts > 0
          ) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is not finished, and has committed no checkpoint for an hour."

      # Keep the threshold at a few times the interval at which the jobs save their weights.
      - alert: PrefixLedgerRedoLogUntrimmed
        expr: max by (run) (prefix_ledger_redo_log_age_seconds) > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: No checkpoint has trimmed the redo log of {{ $labels.run }} for six hours, so its store keeps growing.
