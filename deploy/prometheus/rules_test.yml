# For `promtool test rules`.
rule_files: [rules.yml]
evaluation_interval: 1m
group_eval_order: [warmpool.records, warmpool.alerts]

tests:
  - name: a failed proof fires at once, names its owner, and ends after ten minutes
    interval: 1m
    input_series:
      - series: 'warmpool_proof_owner_info{job="warmpool", instance="a", proof="memory", owner="runtime"}'
        values: 1x120
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="fail"}'
        values: 0x19 1x30
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="pass"}'
        values: 0+9x50
    promql_expr_test:
      - {eval_time: 19m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 31m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
    alert_rule_test:
      - eval_time: 20m
        alertname: WarmpoolProofFailed
        exp_alerts:
          - exp_labels: {job: warmpool, instance: a, template: t, proof: memory, verdict: fail, owner: runtime, severity: critical}
            exp_annotations:
              summary: The memory proof failed on t.
              description: The instance was not leased again as it was. The evidence is under "Recent failures" in `warmpool dashboard`.

  - name: the very first failure of a series fires
    interval: 1m
    input_series:
      - series: 'warmpool_proof_owner_info{job="warmpool", instance="a", proof="memory", owner="runtime"}'
        values: 1x120
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="fail"}'
        values: _x20 1x30
    promql_expr_test:
      - {eval_time: 19m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 20m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolProofFailed"}', value: 1}]}
      - {eval_time: 31m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: a failure fires when a restart took its counter from 1 to 1
    interval: 1m
    input_series:
      - series: 'warmpool_proof_owner_info{job="warmpool", instance="a", proof="memory", owner="runtime"}'
        values: 1x120
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="fail"}'
        values: 1x60
      - series: 'process_start_time_seconds{job="warmpool", instance="a"}'
        values: 0x29 1790x30
    promql_expr_test:
      - {eval_time: 29m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 30m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolProofFailed"}', value: 1}]}
      - {eval_time: 41m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: a failure fires when it fell in a gap between scrapes, and an old one does not fire again
    interval: 1m
    input_series:
      - series: 'warmpool_proof_owner_info{job="warmpool", instance="a", proof="memory", owner="runtime"}'
        values: 1x120
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="fail"}'
        values: 0x9 _x15 1x19 _x15 1x20
    promql_expr_test:
      - {eval_time: 25m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolProofFailed"}', value: 1}]}
      - {eval_time: 61m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: a restart alone does not fire
    interval: 1m
    input_series:
      - series: 'warmpool_proof_owner_info{job="warmpool", instance="a", proof="memory", owner="runtime"}'
        values: 1x120
      - series: 'warmpool_proofs_total{job="warmpool", instance="a", template="t", proof="memory", verdict="fail"}'
        values: 3x19 0x20
      - series: 'process_start_time_seconds{job="warmpool", instance="a"}'
        values: 0x19 1190x20
    promql_expr_test:
      - {eval_time: 21m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: one failed rung fires for ten minutes, and routine escalations never do
    interval: 1m
    input_series:
      - series: 'warmpool_escalations_total{job="warmpool", instance="a", template="t", reason="rung-failed"}'
        values: 0x19 1x30
      - series: 'warmpool_escalations_total{job="warmpool", instance="a", template="t", reason="change-of-hands"}'
        values: 0+9x50
    promql_expr_test:
      - {eval_time: 19m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 31m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
    alert_rule_test:
      - eval_time: 20m
        alertname: WarmpoolRungFailed
        exp_alerts:
          - exp_labels: {job: warmpool, instance: a, template: t, reason: rung-failed, severity: warning}
            exp_annotations:
              summary: A reset in place failed on t.
              description: The instance went back to its snapshot, which is slower. The log says why, under "reset in place failed".

  - name: missing the budget 4% of the time is within a p95
    interval: 1m
    input_series:
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="warm"}'
        values: 0+100x60
      - series: 'warmpool_budget_misses_total{job="warmpool", instance="a", template="t"}'
        values: 0+4x60
    promql_expr_test:
      - {eval_time: 60m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 60m, expr: 'round(100 * template:warmpool_budget_misses:ratio_rate5m)', exp_samples: [{labels: '{job="warmpool", template="t"}', value: 4}]}

  - name: missing it 8% of the time burns slowly
    interval: 1m
    input_series:
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="warm"}'
        values: 0+100x60
      - series: 'warmpool_budget_misses_total{job="warmpool", instance="a", template="t"}'
        values: 0+8x60
    promql_expr_test:
      - {eval_time: 10m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 30m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolBudgetBurnSlow"}', value: 1}]}

  - name: missing it half the time burns fast, and that ends soon after it stops
    interval: 1m
    input_series:
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="warm"}'
        values: 0+100x60
      - series: 'warmpool_budget_misses_total{job="warmpool", instance="a", template="t"}'
        values: 0+50x10 500x50
    promql_expr_test:
      - {eval_time: 5m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolBudgetBurnFast"}', value: 1}]}
      - {eval_time: 15m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: a few slow acquires of a quiet pool do not fire
    interval: 1m
    input_series:
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="warm"}'
        values: 0+0.1x60
      - series: 'warmpool_budget_misses_total{job="warmpool", instance="a", template="t"}'
        values: 0+0.1x60
    promql_expr_test:
      - {eval_time: 60m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: one refusal fires
    interval: 1m
    input_series:
      - series: 'warmpool_acquires_total{job="warmpool", instance="a", template="t", result="pool_exhausted"}'
        values: 0x9 1x20
    promql_expr_test:
      - {eval_time: 9m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 10m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolPoolExhausted"}', value: 1}]}
      - {eval_time: 16m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}

  - name: one failed restore does not fire, and a run of them does
    interval: 1m
    input_series:
      - series: 'warmpool_refill_failures_total{job="warmpool", instance="a", template="t"}'
        values: 0x4 1x14 1+2x10
    promql_expr_test:
      - {eval_time: 9m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 26m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolRefillFailing"}', value: 1}]}

  - name: a build that keeps failing fires
    interval: 1m
    input_series:
      - series: 'warmpool_build_failing{job="warmpool", instance="a", template="t"}'
        values: 1 0x3 1x5
    promql_expr_test:
      - {eval_time: 4m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 7m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolBuildFailing"}', value: 1}]}

  - name: a record that is not written fires
    interval: 1m
    input_series:
      - series: 'warmpool_record_failures_total{job="warmpool", instance="a"}'
        values: 0x4 1x5
    promql_expr_test:
      - {eval_time: 4m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 5m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolRecordsFailing"}', value: 1}]}

  - name: a lost write fires
    interval: 1m
    input_series:
      - series: 'warmpool_lost_writes_total{job="warmpool", instance="a", template="default"}'
        values: 0x4 1x5
    promql_expr_test:
      - {eval_time: 4m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 5m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolWritesLost"}', value: 1}]}

  - name: a node that stays cut off fires
    interval: 1m
    input_series:
      - series: 'warmpool_store_reachable{job="warmpool", instance="a"}'
        values: 1 0 1 0x5
    promql_expr_test:
      - {eval_time: 2m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 4m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolCutOff"}', value: 1}]}

  - name: a service that stays down fires
    interval: 1m
    input_series:
      - series: 'up{job="warmpool", instance="a"}'
        values: 1 0 1 0x5
    promql_expr_test:
      - {eval_time: 2m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 4m, expr: 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [{labels: '{alertname="WarmpoolDown"}', value: 1}]}

  - name: the p95 and the warm share are recorded
    interval: 1m
    input_series:
      - series: 'warmpool_acquire_duration_seconds_bucket{job="warmpool", instance="a", template="t", le="0.1"}'
        values: 0+90x10
      - series: 'warmpool_acquire_duration_seconds_bucket{job="warmpool", instance="a", template="t", le="0.3"}'
        values: 0+100x10
      - series: 'warmpool_acquire_duration_seconds_bucket{job="warmpool", instance="a", template="t", le="+Inf"}'
        values: 0+100x10
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="warm"}'
        values: 0+90x10
      - series: 'warmpool_claims_total{job="warmpool", instance="a", template="t", result="waited"}'
        values: 0+10x10
    promql_expr_test:
      - {eval_time: 10m, expr: 'round(1000 * template:warmpool_acquire_duration_seconds:p95_rate5m)', exp_samples: [{labels: '{job="warmpool", template="t"}', value: 200}]}
      - {eval_time: 10m, expr: 'round(100 * template:warmpool_warm_claims:ratio_rate5m)', exp_samples: [{labels: '{job="warmpool", template="t"}', value: 90}]}
