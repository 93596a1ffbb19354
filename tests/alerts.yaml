# For `promtool test rules`: each alert fires for its cause, and for nothing beside it.
rule_files: [../deploy/files/alerts.yaml]
tests:
  - name: all is well
    interval: 1m
    input_series:
      - {series: 'machinist_leader{pod="a"}', values: 1x120}
      - {series: 'machinist_leader{pod="b"}', values: 0x120}
      - {series: 'machinist_rollout_in_progress{deployment="done"}', values: 0x120}
      - {series: 'machinist_rollout_progress_timestamp_seconds{deployment="done"}', values: 0x120}
      - {series: 'machinist_rollout_in_progress{deployment="moving"}', values: 1x120}
      - {series: 'machinist_rollout_progress_timestamp_seconds{deployment="moving"}', values: 0+60x120}
      - {series: 'machinist_drain_blocked{machine="busy"}', values: 0x120}
      - {series: 'machinist_drain_force_timestamp_seconds{machine="busy"}', values: 7200x120}
      - {series: 'machinist_orphans{state="young"}', values: 1x120}
      - {series: 'machinist_driver_calls_total{driver="sim",result="ok"}', values: 0+9x120}
      - {series: 'machinist_driver_calls_total{driver="sim",result="exhausted"}', values: 3x120}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 115m, exp_samples: []}

  - name: nothing is scraped
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="MachinistNoLeader"}', value: 1}]

  - name: all is wrong
    interval: 1m
    input_series:
      - {series: 'machinist_leader{pod="a"}', values: 0x120}
      - {series: 'machinist_rollout_deadline_exceeded{deployment="late"}', values: 1x120}
      - {series: 'machinist_rollout_in_progress{deployment="still"}', values: 1x120}
      - {series: 'machinist_rollout_progress_timestamp_seconds{deployment="still"}', values: 0x120}
      - {series: 'machinist_drain_blocked{machine="soon"}', values: 1x120}
      - {series: 'machinist_drain_force_timestamp_seconds{machine="soon"}', values: 7200x120}
      - {series: 'machinist_drain_blocked{machine="later"}', values: 1x120}
      - {series: 'machinist_drain_force_timestamp_seconds{machine="later"}', values: 9000x120}
      - {series: 'machinist_driver_calls_total{driver="sim",result="not_authorised"}', values: 0+1x120}
      - {series: 'machinist_machines_held{reason="BadClass"}', values: 2x120}
      - {series: 'machinist_orphans{state="refused"}', values: 4x120}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 115m
        exp_samples:
          - {labels: '{alertname="MachinistNoLeader"}', value: 1}
          - {labels: '{alertname="MachinistRolloutStuck"}', value: 2}
          - {labels: '{alertname="MachinistDrainBlocked"}', value: 2}
          - {labels: '{alertname="MachinistDrainAboutToBeForced"}', value: 1}
          - {labels: '{alertname="MachinistCloudRefusing"}', value: 1}
          - {labels: '{alertname="MachinistMachinesHeld"}', value: 1}
          - {labels: '{alertname="MachinistSweepRefused"}', value: 1}
