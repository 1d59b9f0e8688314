# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m
tests:
  - name: a healthy run, a finished one, one under a recent hold and one between two saves raise nothing
    interval: 5m
    input_series:
      - {series: 'up{job="prefix-ledger-gc", instance="a"}', values: 1x12}
      - {series: 'up{job="prefix-ledger-gc", instance="b"}', values: 0x12}
      - {series: prefix_ledger_gc_database_up, values: 1x12}
      - {series: 'prefix_ledger_gc_last_pass_timestamp_seconds{run="r"}', values: 0+300x12}
      - {series: 'prefix_ledger_gc_problems{run="r", cause="store_unreachable"}', values: 0x10 1x1}
      - {series: 'prefix_ledger_open_checkpoint_age_seconds{run="r"}', values: 30x12}
      - {series: 'prefix_ledger_head_age_seconds{run="done"}', values: 99999x12}
      - {series: 'prefix_ledger_run_finished{run="done"}', values: 1x12}
      - {series: 'prefix_ledger_gc_oldest_collectable_age_seconds{run="held"}', values: 99999x12}
      - {series: 'prefix_ledger_holds{run="held"}', values: 1x12}
      - {series: 'prefix_ledger_head_age_seconds{run="redo"}', values: 7200x12}
      - {series: 'prefix_ledger_run_finished{run="redo"}', values: 0x12}
      - {series: 'prefix_ledger_redo_log_rollouts{run="redo"}', values: 512x12}
      - {series: 'prefix_ledger_redo_log_age_seconds{run="redo"}', values: 7200x12}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1h, exp_samples: []}

  - name: each fault raises its alert
    interval: 5m
    input_series:
      - {series: 'up{job="prefix-ledger-gc"}', values: 0x300}
      - {series: prefix_ledger_gc_database_up, values: 0x300}
      - {series: 'prefix_ledger_gc_last_pass_timestamp_seconds{run="r"}', values: 0x300}
      - {series: 'prefix_ledger_gc_problems{run="r", cause="terminal_missing"}', values: 3x300}
      - {series: 'prefix_ledger_gc_problems{run="r", cause="delete_failed"}', values: 1x300}
      - {series: 'prefix_ledger_gc_oldest_collectable_age_seconds{run="r"}', values: 0+300x300}
      - {series: 'prefix_ledger_holds{run="r"}', values: 0x300}
      - {series: 'prefix_ledger_holds{run="held"}', values: 1x300}
      - {series: 'prefix_ledger_open_checkpoint_age_seconds{run="r"}', values: 0+300x300}
      - {series: 'prefix_ledger_head_age_seconds{run="r"}', values: 0+300x300}
      - {series: 'prefix_ledger_run_finished{run="r"}', values: 0x300}
      - {series: 'prefix_ledger_redo_log_age_seconds{run="redo"}', values: 0+300x300}
    promql_expr_test:
      - expr: count by (alertname, run, cause) (ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="PrefixLedgerCollectorDown"}', value: 1}
          - {labels: '{alertname="PrefixLedgerDatabaseUnreachable"}', value: 1}
          - {labels: '{alertname="PrefixLedgerCollectorStalled", run="r"}', value: 1}
          - {labels: '{alertname="PrefixLedgerDataAtRisk", run="r", cause="terminal_missing"}', value: 1}
          - {labels: '{alertname="PrefixLedgerCollectionFailing", run="r", cause="delete_failed"}', value: 1}
          - {labels: '{alertname="PrefixLedgerBacklogOld", run="r"}', value: 1}
          - {labels: '{alertname="PrefixLedgerHoldForgotten", run="held"}', value: 1}
          - {labels: '{alertname="PrefixLedgerCheckpointStuck", run="r"}', value: 1}
          - {labels: '{alertname="PrefixLedgerHeadOld", run="r"}', value: 1}
          - {labels: '{alertname="PrefixLedgerRedoLogUntrimmed", run="redo"}', value: 1}
